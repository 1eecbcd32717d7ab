"""Converts and checks the indices of a batch."""

import reprlib
from collections.abc import Sequence

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray, to_numpy

Rows = Sequence[int] | IntArray
Indices = Sequence[int] | Array | torch.Tensor
"""Indices as a user may pass them."""


def as_list(rows: Rows) -> Sequence[int]:
    """Return indices as a stock loader hands them to a dataset."""
    return rows.tolist() if isinstance(rows, np.ndarray) else rows


def as_rows(indices: object) -> IntArray:
    """Return a batch's indices as an array."""
    # The usual case comes first, because the checks below would add to each batch's time.
    if type(indices) is np.ndarray and indices.ndim == 1:  # noqa: SIM102
        if indices.dtype == np.int64 and indices.flags.carray:
            return indices
    rows = np.asarray(to_numpy(indices))
    if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
        raise TypeError(f"indices must be a flat list of integers, not {reprlib.repr(indices)}")
    return np.require(rows, np.int64, ["C", "A"])


def are_within(rows: IntArray, size: int) -> bool:
    """Whether all rows lie from 0 to ``size - 1``. Read as unsigned, a negative one is huge."""
    return len(rows) == 0 or bool(rows.view(np.uint64).max() < size)


def rows_within(indices: object, size: int) -> IntArray:
    """Return the indices in ``range(size)``, or raise. Negative ones count from the end."""
    rows = as_rows(indices)
    if are_within(rows, size):
        return rows
    if rows.min() < -size or rows.max() >= size:
        raise outside_error(rows, size)
    return rows % size


def outside_error(rows: IntArray, size: int) -> IndexError:
    index = rows.max() if rows.max() >= size else rows.min()
    return IndexError(
        f"index {index} is outside the dataset's {size} samples; if it is a sampler's "
        "placeholder, wrap the dataset in PaddedDataset"
    )
