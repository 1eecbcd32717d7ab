"""What this rank reads of a whole epoch."""

from collections.abc import Iterator

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.grouping import gather
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.warn import warn
from torchfedshard._distributed.ranks import Ranks
from torchfedshard.sampling._stages.draws.base import Draws
from torchfedshard.sampling._stages.order import Order
from torchfedshard.sampling._stages.source import Sources
from torchfedshard.sampling._stages.split import RankSlice, Share, even_stretch, slice_of
from torchfedshard.sampling._stages.tail import Lengths, lengths_of, refuse_empty

_TOLERATED_FRACTION = 0.1

IndexChunk = tuple[IntArray, IntArray | None]
"""Places, and the table that holds their dataset indices; ``None`` if they are the indices."""


class EpochPlan:
    """Says what this rank reads of any epoch, after all ranks together have ``taken`` indices."""

    def __init__(self, sources: Sources, order: Order, ranks: Ranks) -> None:
        self.sources, self.order, self.ranks = sources, order, ranks
        self.sizes = order.draw.sizes(sources)
        """How many draws each source gives, before the tail rule and ``num_samples`` apply."""
        # A rank that reads alone may have empty epochs, except that MindSpore refuses those too.
        if ranks.world_size > 1 or order.options.order == "mindspore":
            refuse_empty(self.sizes, sources.readers, order.options.tail)
        order.check(sources)
        self.number, self.reader = sources.locate(ranks.rank)
        self.source = sources.source(self.number)
        self._whole = self._lengths_from(0)

    def lengths(self, taken: int = 0) -> Lengths:
        """Return the lengths of what is left of an epoch."""
        # `start` is 0, unless the position was saved on another number of ranks.
        steps, start = divmod(taken, self.ranks.world_size)
        return (self._lengths_from(start) if start else self._whole).after(steps)

    def read(self, epoch: int, taken: int, count: int) -> Iterator[IndexChunk]:
        """Yield ``count`` of this rank's indices, wrapping round if need be."""
        if count == 0:
            return
        steps, start = divmod(taken, self.ranks.world_size)
        if self.order.blocks is None:
            draws, table = self._draws
            share = Share(self._slice(start), self.order.maps(self.source, draws, epoch))
        else:
            share = self.order.shares(self.sources, self.source, epoch)(self.reader)
            table = None if self.sources.partition is None else self.sources.partition.indices
        for places in share.read(steps, count):
            yield places, table

    def warn_of_costly_tail(self) -> None:
        """Warn if the tail rule repeats or leaves out many samples, as the sources are unequal."""
        options, world_size = self.order.options, self.ranks.world_size
        if len(self.sizes) == 1 or options.num_samples is not None:
            return
        each, own = self._whole.longest, self.sizes // self.sources.readers
        reads, draws = each * world_size, sum(self.sizes.tolist())
        worst = int(own[np.abs(own - each).argmax()])
        is_costly_for_one = abs(each - worst) > max(1, min(each, worst))
        if is_costly_for_one or abs(reads - draws) > max(world_size, _TOLERATED_FRACTION * draws):
            rule = "short ranks repeat theirs" if reads > draws else "long ranks leave some out"
            warn(
                f"the ranks hold unequal numbers of samples, and {rule}: an epoch has {reads:,} "
                f"reads of {draws:,} samples, and a rank with {worst:,} reads {each:,}. Give "
                f"DistributedShardSampler tail={options.tail!r} if you intend that, or "
                "tail='uneven' to read each sample once"
            )

    @lazy_property
    def _draws(self) -> tuple[Draws, IntArray | None]:
        """This rank's draws, and the dataset index at each of their places."""
        draws, members = self.order.draw.over(self.source), self.source.members
        if draws.entries is not None:
            members = draws.entries if members is None else gather(members, draws.entries)
        return Draws(draws.maps), members

    def _slice(self, start: int) -> RankSlice:
        size, readers = int(self.sizes[self.number]), self.source.readers
        if self.order.blocks is not None:
            return even_stretch(size, readers, self.reader)
        return slice_of(size, readers, self.reader, self.order.options, start)

    def _lengths_from(self, start: int) -> Lengths:
        options, own = self.order.options, self._slice(start).length
        whole = lengths_of(own, self.sizes - start, self.sources.readers, options.tail)
        return whole.capped(options.num_samples)
