"""The table of whole samples that is nearest to giving every client the overall mix."""

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard.exchange._planner.rebalance import level_rows

_MOVE_COST = 1e-3
"""Rounding a cell towards what it holds saves a move, which is worth this much surplus."""
_PRICING_WORK = 4 * 10**7
"""How many cells the rounds of pricing visit in all."""


def rounded_even_table(held: IntArray, whole: IntArray, fraction: FloatArray) -> IntArray:
    """Round each cell up or down so that all sums are those of ``held``, with little surplus."""
    row_ups, column_ups = (held.sum(axis=axis) - whole.sum(axis=axis) for axis in (1, 0))
    noise = _native.uniforms(held.size, 0).reshape(held.shape)
    merit = fraction + _MOVE_COST * ((held > whole) + noise / 2)
    # Each row and column is priced so that the cells it should round up are those above zero.
    for _ in range(min(max(_PRICING_WORK // held.size, 6), 60)):
        merit -= _cutoffs(merit, row_ups)[:, None]
        merit -= _cutoffs(merit.T, column_ups)
    ups = np.empty(held.shape, dtype=np.int64)
    by_merit = np.argsort(-merit, axis=0, kind="stable")
    np.put_along_axis(ups, by_merit, np.arange(len(held))[:, None] < column_ups, axis=0)

    # The columns are right. Mend the rows with the closest calls first; the last pass cannot fail.
    excess = ups.sum(axis=1) - row_ups
    for doubt in (*(_MOVE_COST * 4.0 ** np.arange(-1, 5)), np.inf):
        if excess.any():
            is_free = np.abs(merit) <= doubt
            level_rows(ups, np.where(is_free, 0, ups), np.where(is_free, 1, ups), excess)
    return whole + ups


def _cutoffs(merit: FloatArray, counts: IntArray) -> FloatArray:
    """Return for each row a value that ``counts`` of its entries lie above."""
    ascending = np.array(merit, order="C")
    ascending.sort(axis=1)
    rows, width = np.arange(len(merit)), merit.shape[1]
    below = ascending[rows, np.maximum(width - counts - 1, 0)]
    above = ascending[rows, np.minimum(width - counts, width - 1)]
    cutoffs: FloatArray = (below + above) / 2 + (counts == 0)
    return cutoffs
