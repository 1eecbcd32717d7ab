"""Chooses how a loader reads a pass. ``repr(loader)`` prints this same choice."""

from typing import NamedTuple

from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.loading._batcher import Batcher


class ReadPath(NamedTuple):
    name: str
    """What ``repr`` says."""
    in_workers: bool = False
    arrays: Arrays | None = None
    """On the fast path, the arrays from which several batches are gathered at once."""


def choose_path(
    batcher: Batcher, *, has_workers: bool, has_init_fn: bool, pins: bool, is_our_sampler: bool
) -> ReadPath:
    """Choose from the dataset's description and the loader's options, before any read."""
    if batcher.is_fused:
        # Sending a fused batch between processes costs more than building it. So workers start
        # only if the user's code must run in them.
        if has_workers and (has_init_fn or not batcher.is_native):
            return ReadPath("fused path in workers", in_workers=True)
        return ReadPath("fused path")
    if (arrays := batcher.arrays()) is None:
        return ReadPath(f"ordinary path, as {batcher.why_not_fused}", has_workers)
    if has_workers or pins or not is_our_sampler:
        reason = "it has workers, pin_memory or a sampler that is not ours"
        return ReadPath(f"ordinary path, as {reason}", has_workers)
    return ReadPath("fast path", arrays=arrays)
