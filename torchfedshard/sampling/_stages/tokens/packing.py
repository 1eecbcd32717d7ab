"""Packs samples into batches under a budget."""

from typing import NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, sums_by
from torchfedshard._core.grouping import group

MAX_TOKENS = 2**31


class Budget(NamedTuple):
    lengths: IntArray
    """The length that each code stands for, descending."""
    max_tokens: int
    padded: bool


class Packing(NamedTuple):
    batch_of: IntArray
    """The batch of each sample, longest sample first."""
    costs: IntArray


class Packer:
    """Finds the fewest batches that hold these samples, and packs them into that many or more."""

    def __init__(self, codes: Array, budget: Budget, readers: int) -> None:
        present, self._offsets, self.longest_first = group(codes)
        self._lengths, self._padded = budget.lengths[present], budget.padded
        self._runs = self._lengths, self._offsets, budget.max_tokens
        if len(codes) == 0:
            fewest = 0
        elif budget.padded:
            fewest = _native.count_padded(*self._runs)
        else:
            tokens = int(self._lengths @ np.diff(self._offsets))
            bound = -(-tokens // (budget.max_tokens * readers)) * readers
            even = self._evenly(min(bound, len(codes)))
            self._fewest = even or Packing(*_native.pack_tightly(*self._runs))
            fewest = len(self._fewest.costs)
        self.fewest_batches = fewest

    def pack(self, count: int) -> Packing:
        """Return ``count`` batches, which may be from ``fewest_batches`` up to one per sample."""
        if count == 0:
            return Packing(self.longest_first, self.longest_first)
        if self._padded:
            return Packing(*_native.pack_padded(*self._runs, count))
        if count == len(self._fewest.costs):
            return self._fewest
        return self._evenly(count) or self._split(self._fewest.batch_of.copy(), count)

    def _evenly(self, count: int) -> Packing | None:
        packing = Packing(*_native.pack_evenly(*self._runs, count))
        return packing if len(packing.costs) else None

    def _split(self, batch_of: IntArray, count: int) -> Packing:
        """Move every other sample of the costliest batches to new ones, until there are enough."""
        lengths = np.repeat(self._lengths, np.diff(self._offsets))
        while True:
            _, offsets, by_batch = group(batch_of)
            costs = sums_by(batch_of, lengths, len(offsets) - 1)
            if len(costs) == count:
                return Packing(batch_of, costs)
            divisible = np.flatnonzero(np.diff(offsets) > 1)
            costliest = divisible[np.argsort(-costs[divisible], kind="stable")]
            for new, batch in enumerate(costliest[: count - len(costs)], start=len(costs)):
                batch_of[by_batch[offsets[batch] + 1 : offsets[batch + 1] : 2]] = new
