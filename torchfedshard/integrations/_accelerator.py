"""What the adapters for Accelerate and for the Trainer both do with an ``Accelerator``."""

from accelerate import Accelerator
from accelerate.utils import send_to_device


def on_device_of(accelerator: Accelerator, batch: object) -> object:
    """Move a batch as Accelerate's own loaders do, unless ``device_placement`` is off."""
    if not accelerator.device_placement:
        return batch
    return send_to_device(batch, accelerator.device, accelerator.non_blocking)


def refuse_sequence_parallelism(accelerator: Accelerator, remedy: str) -> None:
    """Raise under DeepSpeed Ulysses, whose wrapper around a loader has no ``set_epoch``."""
    config = accelerator.parallelism_config
    if config is not None and config.sp_size > 1:
        raise ValueError(
            f"parallelism_config has sp_size={config.sp_size}, but DeepSpeed Ulysses hides the "
            f"loader's epoch and position, so a resumed run would repeat samples; {remedy}"
        )
