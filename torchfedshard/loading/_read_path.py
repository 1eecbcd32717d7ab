"""Chooses how a loader reads a pass. ``repr(loader)`` prints this same choice."""

from typing import NamedTuple

from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.datasets._fused.pipeline import NOT_ONE_CHAIN
from torchfedshard.datasets._fused.report import report_on
from torchfedshard.datasets._reading.description import describe
from torchfedshard.loading._batcher import Batcher


class ReadPath(NamedTuple):
    name: str
    in_workers: bool = False
    arrays: Arrays | None = None
    """On the fast path, the arrays from which several batches are gathered at once."""


_ORDINARY = "ordinary path"


def choose_path(
    batcher: Batcher, *, has_workers: bool, has_init_fn: bool, pins: bool, is_our_sampler: bool
) -> ReadPath:
    """Choose from the dataset's description and the loader's options, before any read."""
    if batcher.is_fused:
        if has_workers and (has_init_fn or not batcher.is_cheap):
            return ReadPath("fused path in workers", in_workers=True)
        return ReadPath("fused path")
    if (arrays := batcher.arrays()) is None:
        return ReadPath(_ORDINARY, has_workers)
    if has_workers or pins or not is_our_sampler:
        reason = "it has workers, pin_memory or a sampler that is not ours"
        return ReadPath(f"{_ORDINARY}, as {reason}", has_workers)
    return ReadPath("fast path", arrays=arrays)


def path_text(batcher: Batcher, path: ReadPath) -> str:
    """Name the dataset's class, its native steps, the path and why, and how to get a faster one."""
    native, problems, remedies, decoder = report_on(describe(batcher.reader.dataset))
    text = type(batcher.reader.dataset).__name__
    text += f" (native: {', '.join(native)}{decoder and '; '}{decoder})" if native else ""
    text += f": {path.name}"
    if path.name == _ORDINARY:
        if not (native or problems or remedies):  # The dataset has no image transforms.
            reason = (
                "it has a collate_fn"
                if batcher.has_collate_fn
                else "its samples are read one by one"
            )
            return f"{text}, as {reason}"
        if not problems or batcher.why_not_fused != NOT_ONE_CHAIN:
            problems.insert(0, batcher.why_not_fused)
        text += f", as {' and '.join(problems)}"
    return f"{text}; to speed it up, {', or '.join(remedies)}" if remedies else text
