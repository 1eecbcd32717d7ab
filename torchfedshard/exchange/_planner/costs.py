"""What the solver minimizes. A cell's final count is cut into *segments* of rising cost."""

from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import Array, FloatArray, IntArray

# The aims in their order: a sample of surplus, a move, a missing cluster, an uneven fill.
SURPLUS_COST, MOVE_COST, _MISSING_COST, _UNEVEN_COST = 1e6, 1e2, 5.0, 0.1
RESIZE_COST = 0.1
"""Breaks ties in favour of the sizes that clients have."""
BINDING_PRICE = 10 * MOVE_COST
"""A limit binds if one more sample of it would buy skew, and not only save a move."""
_MAX_FILL_SEGMENTS = 8_000


class Segments(NamedTuple):
    """Both are segments x cells."""

    ends: FloatArray
    costs: FloatArray
    """For each sample."""


def surplus_alone(whole: IntArray, fraction: FloatArray) -> Segments:
    """Cost 1 for each sample of surplus, in fractions of samples."""
    return _stacked([((whole + fraction).ravel(), 0.0), (np.inf, 1.0)], whole.size)


def all_aims(whole: IntArray, fraction: FloatArray) -> Segments:
    """Reward a cell's first sample most, then each by how far the cell is from its even count."""
    whole, fraction = whole.ravel(), fraction.ravel()
    segments: list[tuple[Array | float, Array | float]] = [(np.minimum(whole, 1), -_MISSING_COST)]
    num_steps = min(max(_MAX_FILL_SEGMENTS // len(whole), 2), 48)
    logarithm = np.log(np.maximum(whole, 1))
    for step in range(1, num_steps + 1):
        reward = _UNEVEN_COST * logarithm * (1 - step / num_steps)
        segments.append((np.rint(whole ** (step / num_steps)), -reward))
    segments.append((whole + 1, SURPLUS_COST * (1 - fraction) - _MISSING_COST * (whole == 0)))
    return _stacked([*segments, (np.inf, SURPLUS_COST)], whole.size)


def _stacked(segments: list[tuple[Array | float, Array | float]], num_cells: int) -> Segments:
    ends = np.array([np.broadcast_to(end, num_cells) for end, _ in segments])
    return Segments(ends, np.array([np.broadcast_to(cost, num_cells) for _, cost in segments]))
