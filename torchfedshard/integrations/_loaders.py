"""What the adapters need to know of a loader."""

from typing import Any

from torch.utils.data import DataLoader

from torchfedshard.loading._workers import WORKER_OPTIONS
from torchfedshard.sampling._sampler import DistributedShardSampler
from torchfedshard.sampling._token_sampler import sampler_within


def sampler_of(loader: object) -> DistributedShardSampler | None:
    """Return the sampler behind a loader's batches, if it is ours."""
    if (batch_sampler := getattr(loader, "batch_sampler", None)) is not None:
        return sampler_within(batch_sampler)
    sampler = getattr(loader, "sampler", None)  # The loader has batch_size=None.
    return sampler if isinstance(sampler, DistributedShardSampler) else sampler_within(sampler)


def loading_options(loader: DataLoader[object]) -> dict[str, Any]:
    """Return the arguments with which another loader loads and collates as this one does."""
    return {name: getattr(loader, name) for name in ("collate_fn", "generator", *WORKER_OPTIONS)}
