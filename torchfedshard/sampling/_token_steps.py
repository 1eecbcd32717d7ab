"""Lays the packed batches of all sources out in steps, equally many on every rank."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.draws import random_order, shuffled_within
from torchfedshard._core.grouping import gather, group
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._packing import Budget, Packer
from torchfedshard.sampling._source import Sources


class RankBatches(NamedTuple):
    """At step ``i``, a rank reads ``indices[starts[i]:ends[i]]``."""

    indices: IntArray
    starts: IntArray
    ends: IntArray
    longest: int
    """The most steps that any rank takes."""

    def from_step(self, step: int) -> Iterator[IntArray]:
        for start, end in zip(self.starts[step:].tolist(), self.ends[step:].tolist(), strict=True):
            yield self.indices[start:end]


class TokenSteps:
    """Packs ``queues``, the items of each source in random order. ``codes`` give their lengths."""

    def __init__(
        self,
        sources: Sources,
        queues: list[IntArray],
        codes: Array,
        budget: Budget,
        tail: str,
        key: int,
    ) -> None:
        self._sources, self._queues, self._tail, self._key = sources, queues, tail, key
        self._readers: list[int] = sources.readers.tolist()
        self._packers = [
            Packer(gather(codes, sources.indices_of(queue)), budget, readers)
            for queue, readers in zip(queues, self._readers, strict=True)
        ]
        self.count = max(packer.fewest_steps for packer in self._packers)
        if tail == "drop":
            filled = (len(queue) // n for queue, n in zip(queues, self._readers, strict=True))
            self.count = min(self.count, *filled)

    def of_rank(self, rank: int) -> RankBatches:
        number, reader = self._sources.locate(rank)
        batch_of, num_batches, line = self._lay_out(number)
        own = line[reader :: self._readers[number]]
        places = np.flatnonzero(_mask(own, num_batches)[batch_of])
        batches, offsets, by_batch = group(batch_of[places])
        at = batches.searchsorted(own)
        indices = self._sources.indices_of(self._items(number, places[by_batch]))
        return RankBatches(indices, offsets[at], offsets[at + 1], self.count)

    def unread(self, steps: int) -> Iterator[IntArray]:
        """Yield each source's items that no rank has read after so many steps."""
        for number, readers in enumerate(self._readers):
            batch_of, num_batches, line = self._lay_out(number)
            is_read = _mask(line[: steps * readers], num_batches)
            yield self._items(number, np.flatnonzero(~is_read[batch_of]))

    def _items(self, number: int, places: IntArray) -> IntArray:
        return gather(self._queues[number], gather(self._packers[number].longest_first, places))

    def _lay_out(self, number: int) -> tuple[IntArray, int, IntArray]:
        """Return each sample's batch, the number of batches, and those that are read, by step."""
        packer, readers = self._packers[number], self._readers[number]
        slots, key = self.count * readers, derive_key(self._key, "source", number)
        count = min(max(slots, packer.fewest_batches), len(self._queues[number]))
        batch_of, costs = packer.pack(count)
        line = random_order(count, key)
        if count == slots:
            # A step lasts as long as its costliest batch, so it takes batches of like cost.
            steps = line[np.argsort(costs[line], kind="stable")].reshape(-1, readers)
            line = steps[random_order(self.count, self._key)].reshape(-1)
            line = shuffled_within(line, np.arange(0, slots + 1, readers, dtype=np.int64), key)
        elif self._tail == "repeat" and count:
            line = np.resize(line, slots)
        return batch_of, count, line[:slots]


def _mask(members: IntArray, size: int) -> Array:
    mask = np.zeros(size, dtype=np.bool_)
    mask[members] = True
    return mask
