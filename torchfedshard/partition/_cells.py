"""The clients x labels table of a partition, kept sparse."""

from dataclasses import dataclass

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, sums_by
from torchfedshard._core.threads import thread_count


@dataclass(frozen=True, eq=False)
class Cells:
    """The non-zero cells, sorted by client and then by label code."""

    shape: tuple[int, int]
    client: IntArray
    code: IntArray
    count: IntArray

    @classmethod
    def tally(cls, member_codes: Array, offsets: IntArray, num_codes: int) -> "Cells":
        """Count the codes of each client's members."""
        cells = _native.tally(member_codes, offsets, num_codes, thread_count())
        return cls((len(offsets) - 1, num_codes), *cells)

    def dense(self) -> IntArray:
        table = np.zeros(self.shape, dtype=np.int64)
        table[self.client, self.code] = self.count
        return table

    def at(self, client: IntArray, code: IntArray) -> IntArray:
        """Return the counts at these cells, zero or not."""
        ids = np.append(self.client * self.shape[1] + self.code, np.iinfo(np.int64).max)
        wanted = client * self.shape[1] + code
        place = np.searchsorted(ids, wanted)
        return np.where(ids[place] == wanted, np.append(self.count, 0)[place], 0)

    def plus(self, client: IntArray, code: IntArray, change: IntArray) -> "Cells":
        """Return the table with ``change`` added at these cells."""
        width = self.shape[1]
        ids = np.concatenate([self.client * width + self.code, client * width + code])
        ids, cell = np.unique(ids, return_inverse=True)
        counts = sums_by(cell, np.concatenate([self.count, change]), len(ids))
        ids = ids[counts != 0]
        return Cells(self.shape, ids // width, ids % width, counts[counts != 0])

    def skew(self) -> float:
        """Return the size-weighted mean total-variation distance from the overall label mix."""
        total = int(self.count.sum())
        if total == 0:
            return 0.0
        sizes = sums_by(self.client, self.count, self.shape[0]).astype(np.float64)
        label_totals = sums_by(self.code, self.count, self.shape[1])
        # Total variation is the sum of the surpluses, and an empty cell has none.
        surplus = self.count - sizes[self.client] * label_totals[self.code] / total
        return float(np.maximum(surplus, 0).sum() / total)
