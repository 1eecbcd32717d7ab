"""Lays the packed batches of all sources out in steps, equally many on every rank."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._core.draws import random_order, shuffled_within
from torchfedshard._core.grouping import gather, group
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._stages.source import Sources
from torchfedshard.sampling._stages.tokens.packing import Budget, Packer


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


class Queue(NamedTuple):
    """Items in random order, which ``readers`` consecutive ranks share. No batch spans windows."""

    windows: list[IntArray]
    readers: int


class TokenSteps:
    """Packs the queues of all ranks. ``codes`` give the samples' lengths."""

    def __init__(
        self,
        sources: Sources,
        queues: list[Queue],
        codes: Array,
        budget: Budget,
        tail: str,
        key: int,
    ) -> None:
        self._sources, self._queues, self._tail, self._key = sources, queues, tail, key
        self._packers = [
            [Packer(gather(codes, sources.indices_of(items)), budget, readers) for items in windows]
            for windows, readers in queues
        ]
        self.count = max(
            -(-sum(packer.fewest_batches for packer in packers) // queue.readers)
            for packers, queue in zip(self._packers, queues, strict=True)
        )
        if tail == "drop":
            filled = (sum(map(len, windows)) // readers for windows, readers in queues)
            self.count = min(self.count, *filled)

    def of_rank(self, rank: int) -> RankBatches:
        first_ranks = offsets_of(np.array([queue.readers for queue in self._queues]))
        number = int(first_ranks.searchsorted(rank, "right")) - 1
        batch_of, num_batches, line = self._lay_out(number)
        own = line[rank - first_ranks[number] :: self._queues[number].readers]
        places = np.flatnonzero(_mask(own, num_batches)[batch_of])
        batches, offsets, by_batch = group(batch_of[places])
        at = batches.searchsorted(own)
        indices = self._sources.indices_of(self._items(number, places[by_batch]))
        return RankBatches(indices, offsets[at], offsets[at + 1], self.count)

    def unread(self, steps: int) -> Iterator[IntArray]:
        """Yield each queue's items that no rank has read after so many steps."""
        for number, queue in enumerate(self._queues):
            batch_of, num_batches, line = self._lay_out(number)
            is_read = _mask(line[: steps * queue.readers], num_batches)
            yield self._items(number, np.flatnonzero(~is_read[batch_of]))

    def _items(self, number: int, places: IntArray) -> IntArray:
        windows, packers = self._queues[number].windows, self._packers[number]
        if len(windows) == 1:
            return gather(windows[0], gather(packers[0].longest_first, places))
        pairs = zip(windows, packers, strict=True)
        return np.concatenate([items[packer.longest_first] for items, packer in pairs])[places]

    def _lay_out(self, number: int) -> tuple[IntArray, int, IntArray]:
        """Return each sample's batch, the number of batches, and the batches in reading order."""
        packers, (windows, readers) = self._packers[number], self._queues[number]
        slots, key = self.count * readers, derive_key(self._key, "source", number)
        # If the steps need more batches than the fewest, each window makes some of them, in
        # proportion to how many more it could make.
        fewest = np.array([packer.fewest_batches for packer in packers])
        spare = offsets_of(np.array(list(map(len, windows))) - fewest)
        further = min(max(0, slots - int(fewest.sum())), int(spare[-1]))
        counts = fewest + np.diff(spare * further // max(1, int(spare[-1])))

        firsts, batches, lines = offsets_of(counts).tolist(), [], []
        for window, (packer, count) in enumerate(zip(packers, counts.tolist(), strict=True)):
            batch_of, costs = packer.pack(count)
            line = random_order(count, derive_key(key, "window", window) if window else key)
            if count == slots:
                # A step lasts as long as its costliest batch, so it takes batches of like cost.
                steps = line[np.argsort(costs[line], kind="stable")].reshape(-1, readers)
                line = steps[random_order(self.count, self._key)].reshape(-1)
                line = shuffled_within(line, np.arange(0, slots + 1, readers, dtype=np.int64), key)
            batches.append(batch_of + firsts[window] if window else batch_of)
            lines.append(line + firsts[window])
        line = np.concatenate(lines)
        if self._tail == "repeat" and len(line):
            line = np.resize(line, slots)
        return (
            batches[0] if len(batches) == 1 else np.concatenate(batches),
            firsts[-1],
            line[:slots],
        )


def _mask(members: IntArray, size: int) -> Array:
    mask = np.zeros(size, dtype=np.bool_)
    mask[members] = True
    return mask
