"""Reads many samples of a dataset at once: as a list, or as one batch where the dataset can."""

import reprlib
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from torch.utils.data import Subset

from torchfedshard._core.arrays import IntArray, to_numpy

Rows = Sequence[int] | IntArray
BatchReader = Callable[[Rows], Any]
"""Returns the rows' samples as columns, or ``None`` if these rows must be read one by one."""


@singledispatch
def batch_reader(dataset: Any) -> BatchReader | None:
    """Return a function that reads a batch without making its samples, if ``dataset`` has one.

    Datasets register theirs by class, so a wrapper that forwards attributes is never skipped.
    """
    return None


@batch_reader.register(Subset)
def _subset_reader(subset: Subset[Any]) -> BatchReader | None:
    if not is_plain_subset(subset) or (read := batch_reader(subset.dataset)) is None:
        return None
    indices = as_rows(subset.indices)
    return lambda rows: read(indices[as_rows(rows)])


def is_plain_subset(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and reads_as(dataset, Subset)


def reads_as(dataset: Any, base: Any) -> bool:
    """Whether ``dataset`` reads as the class ``base`` does; a subclass may have its own way."""
    kind = type(dataset)
    return kind.__getitem__ is base.__getitem__ and kind.__getitems__ is base.__getitems__


def read_samples(dataset: Any, indices: list[int]) -> list[Any]:
    """Return these samples, in one call if the dataset's class offers it."""
    if is_plain_subset(dataset):
        return read_samples(dataset.dataset, [dataset.indices[index] for index in indices])
    if getattr(type(dataset), "__getitems__", None) is None:
        return [dataset[index] for index in indices]
    return list(dataset.__getitems__(indices))


def as_rows(indices: Any) -> IntArray:
    """Return a batch's indices as an array."""
    rows = np.asarray(to_numpy(indices))
    if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
        raise TypeError(f"indices must be a flat list of integers, not {reprlib.repr(indices)}")
    return np.require(rows, np.int64, ["C", "A"])


def outside_error(rows: IntArray, size: int) -> IndexError:
    index = rows.max() if rows.max() >= size else rows.min()
    return IndexError(
        f"index {index} is outside the dataset's {size} samples; if it is a sampler's "
        "placeholder, wrap the dataset in PaddedDataset"
    )
