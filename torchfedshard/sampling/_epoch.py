"""Joins the stages into the stream of one rank."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._orders.base import Order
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

    def __init__(self, source: Source, order: Order, world_size: int) -> None:
        size, smallest, largest = map(order.size, (source.size, source.smallest, source.largest))
        self.source = replace(source, size=size, smallest=smallest, largest=largest)
        """The source, with its sizes counted in draws."""
        self.draws = size if source.sizes is None else sum(map(order.size, source.sizes.tolist()))
        """How many draws all sources together give, before tail and cap."""
        refuse_empty(self.source, order.options.tail)
        self._options, self._world_size = order.options, world_size
        self._order = order.over(source)

    def lengths(self, position: int = 0) -> Lengths:
        """Return the lengths of what is left of an epoch."""
        steps_taken, start = divmod(position, self._world_size)
        own = slice_of(self.source, self._options, start)
        whole = lengths_of(self.source, self._options, own.length, start)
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
