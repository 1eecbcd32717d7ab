"""Array types, and small operations on flat arrays that are cut into groups."""

import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]

MAX_INDEX = 2**63 - 1

_ArrayT = TypeVar("_ArrayT", bound=Array)


def read_only(array: _ArrayT) -> _ArrayT:
    """Freeze an array that nobody else holds, and return a view that cannot be thawed."""
    array.flags.writeable = False
    if isinstance(array.base, np.ndarray):
        array.base.flags.writeable = False
    return array.view()


def offsets_of(sizes: Array) -> IntArray:
    """Return the boundaries of consecutive groups of these sizes, from 0 to their sum."""
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def group_numbers(sizes: Array) -> IntArray:
    """Return each item's group, for consecutive groups of these sizes."""
    return np.repeat(np.arange(len(sizes), dtype=np.int64), sizes)


def concatenated_ranges(starts: IntArray, sizes: IntArray) -> IntArray:
    """Return ``range(start, start + size)`` for each pair, end to end."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1], dtype=np.int64)


def sums_by(groups: IntArray, values: IntArray, num_groups: int) -> IntArray:
    """Return the exact sum of ``values`` in each group."""
    sums = np.zeros(num_groups, dtype=np.int64)
    np.add.at(sums, groups, values)
    return sums


def to_numpy(values: Any) -> Any:
    """Turn a tensor on any device into a NumPy array. Anything else is returned as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    if values.is_floating_point() and values.element_size() < 4:
        values = values.float()  # NumPy has no bfloat16 or float8.
    return values.detach().cpu().numpy()


def first_true(mask: Array) -> int | None:
    """Return the position of the first true entry, or ``None`` if there is none."""
    return int(mask.argmax()) if mask.any() else None
