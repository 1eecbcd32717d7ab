"""The blocks in which slow storage is read."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from torchfedshard._core.arrays import IntArray


class Blocks(NamedTuple):
    """The units in which storage that is slow to seek is read."""

    sizes: IntArray
    """How many samples each block has."""
    block_of: IntArray | None = None
    """The block of each index. Without it, the blocks follow one another."""
    identity: str = ""
    """Names the files. It is equal wherever the same files are seen."""

    def of(self, indices: IntArray) -> IntArray:
        """Return the block that each index lies in."""
        if self.block_of is None:
            return self.sizes.cumsum().searchsorted(indices, "right")
        return self.block_of[indices]


class Cache(Protocol):
    """Holds the blocks of one dataset."""

    max_blocks: int

    def prefetch(self, number: int, for_workers: bool) -> Future[Any]:
        """Start to load a block. It stays at hand for as long as the caller keeps the result."""


Need = tuple[Cache, int]
FindBlocks = Callable[[IntArray], list[Need]]
"""From rows to the blocks that reading them takes."""
