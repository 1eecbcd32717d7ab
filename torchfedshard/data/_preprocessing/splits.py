"""Reads a labelled split, in any of the forms that ``preprocess`` takes, as arrays."""

import reprlib
import warnings
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard._core.labels import as_labels
from torchfedshard.data._array_dataset import ArrayDataset
from torchfedshard.data._batches import as_rows

_MAX_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Split:
    """Sample ``i`` is ``items[rows[i]]`` and ``labels[i]``, so choosing samples copies no item."""

    name: str
    items: Array
    rows: IntArray
    labels: Array

    def select(self, chosen: Array) -> "Split":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])


def read_split(source: Any, name: str) -> Split:
    """Images come as ``(N, C, H, W)``."""
    if isinstance(source, Subset) and type(source).__getitem__ is Subset.__getitem__:
        return read_split(source.dataset, name).select(as_rows(source.indices))
    items, labels = _arrays_of(source, name)
    items, labels = _as_items(items, name), _as_plain_labels(labels, f"{name} labels")
    if len(items) != len(labels):
        raise ValueError(
            f"{name} has {len(items)} items and {len(labels)} labels; the first axis of the items "
            "must count the samples"
        )
    return Split(name, items, np.arange(len(items), dtype=np.int64), labels)


def _as_plain_labels(labels: Any, name: str) -> Array:
    """Return labels as a loss takes them, and as a file holds them without pickling."""
    array = as_labels(labels, name)
    if array.dtype.kind == "O":
        return np.array(array.tolist())
    return array.astype(np.int64) if np.can_cast(array.dtype, np.int64) else array


def _arrays_of(source: Any, name: str) -> Any:
    if type(source) is TensorDataset:
        source = source.tensors
    elif type(source) is ArrayDataset:
        source = source.data if source.batch_transform is None else source[:]
    if isinstance(source, tuple | list) and len(source) == 2:
        return source
    labels = getattr(source, "targets", getattr(source, "labels", None))
    if labels is not None and hasattr(getattr(source, "data", None), "ndim"):
        _warn_of_transforms(source, name)
        is_table = type(source).__name__ == "QMNIST"  # Its first column is the digit.
        return source.data, labels[:, 0] if is_table else labels
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and len(source):
        is_dataset = not isinstance(source, str | dict) and not hasattr(source, "ndim")
        if is_dataset and isinstance(first := source[0], tuple | list) and len(first) == 2:
            return zip(first, *(source[index] for index in range(1, len(source))), strict=True)
    raise TypeError(
        f"{name} must be (items, labels), or a dataset of such pairs, not {reprlib.repr(source)}"
    )


def _warn_of_transforms(dataset: Any, name: str) -> None:
    for attribute in ("transform", "target_transform"):
        transform = getattr(dataset, attribute, None)
        steps = [] if transform is None else getattr(transform, "transforms", [transform])
        if any(type(step).__name__ != "ToTensor" for step in steps):
            warnings.warn(
                f"preprocess reads the stored arrays of {name} and does not apply its {attribute}; "
                "apply that to the result, or pass (items, labels)",
                stacklevel=5,
            )


def _as_items(items: Any, name: str) -> Array:
    if isinstance(items, list | tuple):
        items = [np.asarray(to_numpy(item)) for item in items]
        if len(shapes := {item.shape for item in items}) > 1:
            raise ValueError(
                f"{name} has items of different shapes, such as {shapes.pop()} and {shapes.pop()}; "
                "resize them to one"
            )
    array = np.asarray(to_numpy(items))
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise TypeError(f"{name} items must be an array of numbers, not {reprlib.repr(items)}")
    if array.ndim == 3:
        return array[:, None]
    if array.ndim == 4 and array.shape[3] <= _MAX_CHANNELS < array.shape[1]:
        return array.transpose(0, 3, 1, 2)
    return array
