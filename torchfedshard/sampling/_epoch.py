"""Joins the stages into the stream of one rank."""

from collections.abc import Iterator

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.grouping import gather
from torchfedshard._distributed.ranks import Ranks
from torchfedshard.sampling._orders.base import Order
from torchfedshard.sampling._source import Sources
from torchfedshard.sampling._tail import Lengths, lengths_of, refuse_empty

# Long enough to hide the Python between blocks, and short enough to stay in cache.
_BLOCK_SIZE = 16384

Block = tuple[IntArray, IntArray | None]
"""Places, and the table that holds their dataset indices; ``None`` if they are the indices."""


class EpochPlan:
    """What this rank reads from its source, in any epoch and from any position.

    A *position* counts the indices that all ranks together have taken in an epoch.
    """

    def __init__(self, sources: Sources, order: Order, ranks: Ranks) -> None:
        self.sources, self.order, self.ranks = sources, order, ranks
        self.draws = order.draws(sources.sizes)
        """How many draws each source gives, before tail and cap."""
        refuse_empty(self.draws, sources.readers, order.options.tail)
        order.check(sources)
        self.source = sources.source(*sources.locate(ranks.rank))
        self._steps, entries = order.over(self.source)
        self._members = self.source.members
        if entries is not None:
            self._members = entries if self._members is None else gather(self._members, entries)

    def lengths(self, position: int = 0) -> Lengths:
        """Return the lengths of what is left of an epoch."""
        steps_taken, start = divmod(position, self.ranks.world_size)
        options, own = self.order.options, self.order.slice_of(self.source, start)
        whole = lengths_of(own.length, self.draws - start, self.sources.readers, options.tail)
        return whole.capped(options.num_samples).after(steps_taken)

    def blocks(self, epoch: int, position: int, placeholder: int) -> Iterator[Block]:
        """Yield what is left of ``epoch``, in blocks."""
        read, total, _ = self.lengths(position)
        yield from self.read(epoch, position, read)
        yield from placeholders(total - read, placeholder)

    def read(self, epoch: int, position: int, count: int) -> Iterator[Block]:
        """Yield ``count`` of this rank's indices, wrapping round if need be."""
        # `start` is not 0 only where a position in a shared source was saved at another world size.
        steps_taken, start = divmod(position, self.ranks.world_size)
        first, step, _, period = self.order.slice_of(self.source, start)
        steps = self._steps(epoch) if count else []
        for done in range(0, count, _BLOCK_SIZE):
            block_start = (first + (steps_taken + done) * step) % period
            block = _native.positions(block_start, step, period, min(_BLOCK_SIZE, count - done))
            for next_step in steps:
                block = next_step(block)
            yield block, self._members


def placeholders(count: int, placeholder: int) -> Iterator[Block]:
    for done in range(0, count, _BLOCK_SIZE):
        yield np.full(min(_BLOCK_SIZE, count - done), placeholder, dtype=np.int64), None


def items_drawn(
    sources: Sources, number: int, order: Order, epoch: int, positions: IntArray
) -> IntArray:
    """Return the items at these positions of any source's order. It may overwrite them."""
    if len(positions) == 0:
        return positions
    source = sources.source(number)
    steps, entries = order.over(source)
    for step in steps(epoch):
        positions = step(positions)
    return sources.items_at(source, positions if entries is None else gather(entries, positions))
