"""The default generators of the GPUs, from which a transform draws if its data is on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def gpu_generators() -> tuple[torch.Generator, ...]:
    """Return the generator of each CUDA device, or none if this process has not used CUDA yet.

    Their states are on the host, so reading or changing one does not touch its GPU.
    """
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


@contextmanager
def gpu_states_set_aside(seed: int | None = None) -> Iterator[None]:
    """Let a block draw from copies of the GPUs' states, which start from ``seed`` if it is given.

    The states are swapped, and not saved and set again. After ``set_state`` or ``manual_seed``,
    cuDNN builds the dropout state of a recurrent layer anew, which is slow and shifts its draws.
    """
    originals = [(generator, generator.graphsafe_get_state()) for generator in gpu_generators()]
    try:
        for generator, _ in originals:
            state = generator.clone_state()
            generator.graphsafe_set_state(state if seed is None else state.manual_seed(seed))
        yield
    finally:
        for generator, original in originals:
            generator.graphsafe_set_state(original)
