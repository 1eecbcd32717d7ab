"""Numbers the samples of all ranks, and works out which must travel between two epochs."""

from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.grouping import group
from torchfedshard.partition._partition import Partition, from_flat


class Moves(NamedTuple):
    """What one rank sends and receives to go from one epoch to another.

    A *place* is an index into this rank's ``ReshuffledDataset``.
    """

    outgoing: list[IntArray]
    """For each receiver, positions in this rank's own dataset."""
    incoming: list[IntArray]
    """For each sender, the places that its samples take, in the order in which it sends them."""
    staying: IntArray
    """The new places of the samples that stay on this rank but change their place."""
    stayed_at: IntArray
    """The old places of those samples."""


class Owners:
    """Says which rank's own dataset each sample comes from. That rank is the sample's *owner*.

    Rank ``r`` owns the samples numbered from ``offsets[r]`` up to ``offsets[r + 1]``. The ranks of
    a silo split its dataset in consecutive blocks.
    """

    def __init__(self, silos: list[int], dataset_sizes: list[int]) -> None:
        self.silos = np.array(silos, np.int64)
        self.sizes, self.firsts = np.zeros((2, len(silos)), np.int64)
        by_silo = group(self.silos)
        for ranks in np.split(by_silo.order, by_silo.offsets[1:-1]):
            size, longer = divmod(dataset_sizes[ranks[0]], len(ranks))
            self.sizes[ranks] = size + (np.arange(len(ranks)) < longer)
            self.firsts[ranks] = offsets_of(self.sizes[ranks])[:-1]
        self.offsets = offsets_of(self.sizes)

    def partition(self) -> Partition:
        return from_flat(np.arange(self.offsets[-1], dtype=np.int64), self.offsets.copy())

    def rank_at(self, numbers: IntArray) -> IntArray:
        """Return the owner of each sample, or the holder of each place."""
        return np.searchsorted(self.offsets, numbers, "right") - 1

    def position_of(self, numbers: IntArray) -> IntArray:
        """Return where each sample is in the dataset of its owner."""
        return numbers + (self.firsts - self.offsets[:-1])[self.rank_at(numbers)]

    def moves(self, old: Partition, new: Partition, rank: int) -> Moves:
        """Return what ``rank`` sends and receives to go from the partition ``old`` to ``new``.

        A sample is always sent by its owner, not by its last holder. So one transfer leads from any
        epoch to any other.
        """
        first, stop = self.offsets[rank : rank + 2]
        is_foreign = self.silos != self.silos[rank]
        changed = np.flatnonzero(old.indices != new.indices)
        before, after = old.indices[changed], new.indices[changed]

        # The changed places hold the same samples before and after, in another order.
        was_ours, is_ours = ((first <= each) & (each < stop) for each in (before, after))
        ours, receivers = after[is_ours], self.rank_at(changed[is_ours])
        holders = np.empty_like(receivers)
        holders[np.argsort(ours)] = self.rank_at(changed[was_ours][np.argsort(before[was_ours])])
        travels = (holders != receivers) & is_foreign[receivers]
        outgoing = self._by_rank(self.position_of(ours[travels]), receivers[travels])

        here = slice(*np.searchsorted(changed, [first, stop]))
        places, senders = changed[here] - first, self.rank_at(after[here])
        _, stays, stayed = np.intersect1d(after[here], before[here], True, return_indices=True)
        arrives = is_foreign[senders]
        arrives[stays] = False
        incoming = self._by_rank(places[arrives], senders[arrives])
        return Moves(outgoing, incoming, places[stays], places[stayed])

    def _by_rank(self, values: IntArray, ranks: IntArray) -> list[IntArray]:
        ends = np.bincount(ranks, minlength=len(self.sizes)).cumsum()
        return np.split(values[np.argsort(ranks, kind="stable")], ends[:-1])
