"""Joins the stages into the stream of one rank."""

from collections.abc import Iterator

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._order import Order
from torchfedshard.sampling._source import Source
from torchfedshard.sampling._split import slice_of
from torchfedshard.sampling._tail import Lengths, lengths_of, refuse_empty

# Long enough to hide the Python between blocks, and short enough to stay in cache.
_BLOCK_SIZE = 16384

Block = tuple[IntArray, IntArray | None]
"""Places, and the table that holds their dataset indices; ``None`` if they are the indices."""


class EpochPlan:
    """What this rank reads from one source, in any epoch and from any position.

    A *position* counts the indices that all ranks together have taken in an epoch.
    """

    def __init__(
        self, source: Source, options: Options, world_size: int, balance_codes: Array | None
    ) -> None:
        refuse_empty(source, options.tail)
        self.source = source
        self._options, self._world_size = options, world_size
        self._order = Order(source, options, balance_codes)

    def lengths(self, position: int = 0) -> Lengths:
        """Return the lengths of what is left of an epoch."""
        steps_taken, start = divmod(position, self._world_size)
        share = slice_of(self.source, self._options, start)
        whole = lengths_of(self.source, self._options, share.length, start)
        return Lengths(*(max(0, n - steps_taken) for n in whole.capped(self._options.num_samples)))

    def blocks(self, epoch: int, position: int, placeholder: int) -> Iterator[Block]:
        """Yield what is left of ``epoch``, in blocks."""
        # `start` is not 0 only where a position was saved at another world size.
        steps_taken, start = divmod(position, self._world_size)
        first, step, _ = slice_of(self.source, self._options, start)
        read, total, _ = self.lengths(position)
        size = self.source.size
        steps = self._order.steps(epoch) if read else []
        for done in range(0, read, _BLOCK_SIZE):
            block_start = (first + (steps_taken + done) * step) % size
            block = _native.positions(block_start, step, size, min(_BLOCK_SIZE, read - done))
            for next_step in steps:
                block = next_step(block)
            yield block, self._order.members
        for done in range(read, total, _BLOCK_SIZE):
            yield np.full(min(_BLOCK_SIZE, total - done), placeholder, dtype=np.int64), None
