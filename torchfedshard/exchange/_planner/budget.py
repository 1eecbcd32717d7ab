"""Plans under ``max_moves`` alone, without a solver.

When anyone may send to anyone, a plan is a table of changes whose rows and columns sum to zero.
That reads the same with clients and clusters swapped, so the shorter side is made the rows.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard.exchange._planner.even_table import rounded_even_table
from torchfedshard.exchange._planner.rebalance import level_rows, push_cycles, share_out
from torchfedshard.exchange._planner.tables import even_counts, surplus

_GRADES, _FINER_GRADES = 12, 8
"""In how many steps the moves that mend only part of a sample are let in, and how many steps
replace the one in which the budget runs out."""


def changes_within(held: IntArray, max_moves: int | None) -> tuple[IntArray, bool]:
    """Return the change of each cell, and whether more moves would have lowered the skew."""
    if held.shape[0] > held.shape[1]:
        changes, is_cut_short = changes_within(np.ascontiguousarray(held.T), max_moves)
        return changes.T, is_cut_short

    whole, fraction = even_counts(held.sum(axis=1), held.sum(axis=0))
    budget = int(held.sum()) if max_moves is None else max_moves
    # Up to here, a sample that leaves or arrives mends a whole sample of surplus or deficit.
    sure = np.clip(held, whole, whole + (fraction > 0)) - held
    start = np.zeros_like(held)
    if budget < max(_size(sure), _size(-sure)):
        start, _ = _extended(held, start, sure, budget)
        if budget - _size(start) < 2:
            return start, True
    full = rounded_even_table(held, whole, fraction) - held
    if budget >= _size(full):
        return full, False

    # A cell's last sample overshoots, and mends only the part that was left.
    worth = np.where(full > sure, fraction, 1 - fraction)
    grades = np.linspace(1, 0, _GRADES + 1)[1:-1]
    changes, last = _by_grades(held, start, _stages(sure, full, worth, grades, budget), budget)
    grades = np.linspace(min(last + 1 / _GRADES, 1), last, _FINER_GRADES + 1)[1:]
    other, _ = _by_grades(held, start, _stages(sure, full, worth, grades, budget), budget)
    return other if surplus(held + other) < surplus(held + changes) - 1e-6 else changes, True


def _stages(
    sure: IntArray, full: IntArray, worth: FloatArray, grades: FloatArray, budget: int
) -> Iterator[tuple[IntArray, float]]:
    """Yield ever wider changes to choose from, each with its grade.

    A grade is a quantile of ``worth``. The last stage, whose sums are zero, has the grade -1.
    """
    partial = worth[full != sure]
    grade_of = dict(zip(np.quantile(partial, grades), grades, strict=True)) if len(partial) else {}
    stages = (
        (np.where(worth >= least, full, sure), grade)
        for least, grade in [*grade_of.items(), (0, 0)]
    )
    for stage, (wider, _) in pairwise(stages):
        if _most_moves(wider).sum() > budget:  # Or the budget covers the next stage as well.
            yield stage
    yield full, -1


def _by_grades(
    held: IntArray, changes: IntArray, stages: Iterator[tuple[IntArray, float]], budget: int
) -> tuple[IntArray, float]:
    """Extend the changes stage by stage. Return them, and the grade at which the budget ran out."""
    last = 0.0
    for wanted, grade in stages:
        changes, is_cut_short = _extended(held, changes, wanted, budget, is_zero_sum=grade < 0)
        last = max(last, grade * is_cut_short)
        if budget - _size(changes) < 2:
            break
    return changes, last


def _extended(
    held: IntArray, changes: IntArray, wanted: IntArray, budget: int, is_zero_sum: bool = False
) -> tuple[IntArray, bool]:
    """Take the changes further towards ``wanted``, and say whether the budget cut that short."""
    room, missing, left = wanted - changes, held + changes == 0, budget - _size(changes)
    step = room if is_zero_sum else _zero_sum_part(room, missing)
    if _size(step) > left:
        return changes + _zero_sum_part(step, missing, left), True
    return changes + step, False


def _zero_sum_part(room: Array, missing: Array, budget: int | None = None) -> Array:
    """Return changes between 0 and ``room`` with zero sums: all it can, or ``budget`` moves.

    The first sample of a ``missing`` cell comes first. The rest is in proportion to ``room``.
    """
    # The narrowest type saves most of the time and memory.
    room = room.astype(np.min_scalar_type(-1 - int(np.abs(room).max())))
    changes, excess = _shared_out(room, missing, budget)
    # Give up the moves that found no partner, then add whole cycles from what is left.
    level_rows(changes, np.minimum(changes, 0), np.maximum(changes, 0), excess)
    left = room - changes
    spare = _size(left) if budget is None else budget - _size(changes)
    return changes + push_cycles(np.minimum(left, 0), np.maximum(left, 0), spare)


def _shared_out(room: Array, missing: Array, budget: int | None) -> tuple[Array, IntArray]:
    """Return changes whose columns sum to zero, and the sums of the rows, which are near zero."""
    leaving, first = np.maximum(-room, 0), ((room > 0) & missing).astype(room.dtype)
    later = np.maximum(room, 0) - first
    num_moves = _most_moves(room)
    num_first = np.minimum(first.sum(axis=0), num_moves)
    num_later = num_moves - num_first
    if budget is not None:
        num_first = share_out(num_first, min(budget, int(num_first.sum())))
        num_later = share_out(num_later, budget - int(num_first.sum()))

    # Laid side by side, a column's three parts each keep their size while the rows are levelled.
    width = room.shape[1]
    phase = _native.uniforms(width, 0)
    parts = np.hstack(
        [
            -share_out(leaving, num_first + num_later, phase),
            share_out(first, num_first, phase),
            share_out(later, num_later, phase),
        ]
    )
    excess = parts.sum(axis=1)
    lower = np.hstack([-leaving, np.zeros_like(first), np.zeros_like(later)])
    upper = np.hstack([np.zeros_like(leaving), first, later])
    if budget is not None:  # Rounding the even shares the other way may be enough.
        least = later * num_later // np.maximum(later.sum(axis=0), 1)
        lower[:, -width:], upper[:, -width:] = least, np.minimum(least + 1, later)
        level_rows(parts, lower, upper, excess)
        lower[:, -width:], upper[:, -width:] = 0, later
    level_rows(parts, lower, upper, excess)
    return parts.reshape(len(room), 3, width).sum(axis=1, dtype=room.dtype), excess


def _most_moves(room: Array) -> IntArray:
    """How many samples each column could both lose and gain."""
    most: IntArray = np.minimum(np.maximum(room, 0).sum(axis=0), -np.minimum(room, 0).sum(axis=0))
    return most


def _size(changes: Array) -> int:
    """How many samples arrive."""
    return int(np.maximum(changes, 0).sum())
