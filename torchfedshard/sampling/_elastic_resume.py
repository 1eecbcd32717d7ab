"""What this rank reads of the rest of an epoch, once the number of ranks has changed."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.draws import shuffled
from torchfedshard.sampling._plan import EpochPlan, IndexChunk
from torchfedshard.sampling._positions.position import Segment
from torchfedshard.sampling._stages.source import Sources
from torchfedshard.sampling._stages.split import even_stretch
from torchfedshard.sampling._stages.tail import Lengths, lengths_of

Line = Callable[[int, int], Iterator[IntArray]]
"""Yields a sequence's items, given how many to skip and how many to read."""


class ElasticRest:
    """Finds the unread samples by replaying what the ranks read in the earlier ``segments``.

    ``whole`` is the plan of an unbroken epoch, and ``sources_on`` gives the sources on any number
    of ranks.
    """

    def __init__(
        self,
        whole: EpochPlan,
        sources_on: Callable[[int], Sources],
        epoch: int,
        segments: tuple[Segment, ...],
    ) -> None:
        self._whole, self._order, self._epoch, self._segments = whole, whole.order, epoch, segments
        self._all_sources = [sources_on(segment.world_size) for segment in segments]
        self._all_sources.append(whole.sources)
        is_shared = whole.sources.partition is None
        self._own, sizes = self._stretches() if is_shared else self._dealt()
        self._length = even_stretch(sizes[whole.number], whole.source.readers, whole.reader).length
        self._lengths = lengths_of(
            self._length, np.array(sizes), whole.sources.readers, self._order.options.tail
        )

    def lengths(self, taken: int = 0) -> Lengths:
        return self._lengths.after(taken // self._whole.ranks.world_size)

    def read(self, epoch: int, taken: int, count: int) -> Iterator[IndexChunk]:
        """Yield ``count`` indices: the unread ones, and then repeats from the whole source."""
        world_size = self._whole.ranks.world_size
        steps = taken // world_size
        unread = max(0, min(count, self._length - steps))
        for items in self._own(steps, unread):
            yield self._whole.sources.indices_of(items), None
        repeated = max(0, steps - self._length)
        yield from self._whole.read(epoch, repeated * world_size, count - unread)

    def _stretches(self) -> tuple[Line, list[int]]:
        """Concatenate the old ranks' unread samples, and give each new rank a consecutive run.

        That keeps blocks together, and needs no table.
        """
        first = self._all_sources[0]
        shares = self._order.shares(first, first.source(0), self._epoch)
        lines: list[tuple[Line, int]] = [
            (share.read, share.positions.length)
            for share in map(shares, range(self._segments[0].world_size))
        ]
        for segment, sources in zip(self._segments, self._all_sources[1:], strict=True):
            offsets = offsets_of(np.array([max(0, length - segment.steps) for _, length in lines]))
            size, readers = segment.check_unread(int(offsets[-1])), int(sources.readers[0])
            joined = partial(_read_joined, [line for line, _ in lines], offsets, segment.steps)
            stretches = (even_stretch(size, readers, reader) for reader in range(readers))
            lines = [(partial(joined, own.first), own.length) for own in stretches]
        return lines[self._whole.reader][0], [size]

    def _dealt(self) -> tuple[Line, list[int]]:
        """Give each unread draw to the ranks that now have its client."""
        sources, options = self._all_sources[0], self._order.options
        queues = [
            self._order.items(sources, sources.source(number), self._epoch)
            for number in range(len(sources.sizes))
        ]
        for change, segment in enumerate(self._segments):
            left = [
                self._unread(sources, *numbered, segment.steps) for numbered in enumerate(queues)
            ]
            segment.check_unread(len(unread := np.concatenate(left)))
            if options.shuffle:
                unread = shuffled(unread, options.key("rest", self._epoch, change))
            sources = self._all_sources[change + 1]
            queues = sources.deal(unread)

        whole, sizes = self._whole, list(map(len, queues))
        queue = queues[whole.number]
        if (blocks := self._order.blocks) is not None:
            windows = blocks.arranged(sources, whole.source, self._epoch, queue)
            return windows.share(whole.reader).read, sizes
        own = queue[whole.reader :: whole.source.readers].copy()
        return lambda skipped, count: iter([own[skipped : skipped + count]]), sizes

    def _unread(self, sources: Sources, number: int, queue: IntArray, steps: int) -> IntArray:
        readers = int(sources.readers[number])
        if self._order.blocks is None:
            return queue[steps * readers :]
        windows = self._order.blocks.arranged(sources, sources.source(number), self._epoch, queue)
        shares = map(windows.share, range(readers))
        return np.concatenate([own.joined(steps, own.positions.length - steps) for own in shares])


def _read_joined(
    lines: list[Line], offsets: IntArray, steps: int, first: int, skipped: int, count: int
) -> Iterator[IntArray]:
    """Read from ``lines``, which lie end to end without their first ``steps`` items."""
    start, end = first + skipped, first + skipped + count
    while start < end:
        number = int(offsets.searchsorted(start, "right")) - 1
        stop = min(end, int(offsets[number + 1]))
        yield from lines[number](steps + start - int(offsets[number]), stop - start)
        start = stop
