"""The blocks in which slow storage is read."""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchfedshard._core.arrays import IntArray, group_numbers


class Blocks(NamedTuple):
    """Says which samples are stored together, so that reading one of them loads them all."""

    sizes: IntArray
    """How many samples each block has."""
    block_of: IntArray | None = None
    """The block of each index. If ``None``, each block is a run of consecutive indices."""
    identity: str = ""
    """Identifies the files. Processes that read the same files have the same value."""

    def of(self, indices: IntArray) -> IntArray:
        """Return the block that each index lies in."""
        if self.block_of is None:
            return self.sizes.cumsum().searchsorted(indices, "right")
        return self.block_of[indices]

    def at(self, indices: IntArray) -> "Blocks":
        """Return the blocks of a dataset that consists of these samples."""
        block_of = self.of(indices)
        return Blocks(np.bincount(block_of, minlength=len(self.sizes)), block_of, self.identity)


def concatenated_blocks(found: list[Blocks | None], lengths: list[int]) -> Blocks:
    """Return the blocks of datasets that lie end to end, of which at least one has blocks."""
    known = [each for each in found if each is not None]
    # A dataset without blocks is cut into blocks of the others' size, to be mixed with them.
    usual = max(1, max(int(each.sizes.max(initial=0)) for each in known))
    parts = [
        each or Blocks(np.diff(np.append(np.arange(0, length, usual), length)))
        for each, length in zip(found, lengths, strict=True)
    ]
    sizes = np.concatenate([each.sizes for each in parts])
    identity = " ".join(each.identity for each in known)
    if all(each.block_of is None for each in known):
        return Blocks(sizes, None, identity)
    firsts = accumulate((len(each.sizes) for each in parts), initial=0)
    block_of = [
        first + (group_numbers(each.sizes) if each.block_of is None else each.block_of)
        for each, first in zip(parts, firsts, strict=False)
    ]
    return Blocks(sizes, np.concatenate(block_of), identity)


class BlockHolder(Protocol):
    """Holds the blocks of one dataset."""

    @property
    def max_blocks(self) -> int: ...

    def prefetch(self, number: int, for_workers: bool) -> Future[Any]:
        """Start to load a block. It stays loaded for as long as the caller keeps the future."""


Need = tuple[BlockHolder, int]
FindBlocks = Callable[[IntArray], list[Need]]
"""A function that returns the blocks that must be loaded to read some rows."""
