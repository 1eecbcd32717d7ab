"""Decides whether a dataset's stored labels are the labels that it returns.

The stored labels are trusted only if this module knows the class that reads the samples. A subclass
with a ``__getitem__`` of its own may return anything, and so may a transform that gets the whole
sample.
"""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard._formats.labels.columns import listed, positions_of
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._file_dataset import FileDataset, column_values
from torchfedshard.datasets._hugging_face import is_hugging_face, stored_column
from torchfedshard.datasets._mindrecord_dataset import MindRecordDataset
from torchfedshard.datasets._reading.readers import reading_class


def _ints(values: Any) -> Any:
    return np.asarray(to_numpy(values)).astype(np.int64).tolist()


# What each class passes to its target_transform. Subclasses such as FashionMNIST inherit it.
_TORCHVISION_TARGETS: dict[str, Callable[[Any], Sequence[Any]]] = {
    "CIFAR10": lambda dataset: dataset.targets,
    "Caltech256": lambda dataset: dataset.y,
    "DatasetFolder": lambda dataset: [target for _, target in dataset.samples],
    "MNIST": lambda dataset: _ints(dataset.targets),
    "QMNIST": lambda dataset: _ints(dataset.targets[:, 0]) if dataset.compat else dataset.targets,
    "SEMEION": lambda dataset: _ints(dataset.labels),
    "STL10": lambda dataset: _ints(dataset.labels),
    "SVHN": lambda dataset: _ints(dataset.labels),
    "USPS": lambda dataset: _ints(dataset.targets),
}


def stored_labels(
    dataset: Any, column: str | int | None, rows: IntArray
) -> Array | Sequence[object] | None:
    """Return the labels of these samples, or ``None`` if only reading the samples can tell."""
    reader = reading_class(dataset)
    if reader is None:
        return None
    if (columns := stored_columns(dataset)) is not None:
        values = columns[label_key(columns, column)]
        return np.asarray(to_numpy(values))[rows] if hasattr(values, "__array__") else None
    if reader in (MindRecordDataset, FileDataset):
        is_named = isinstance(column, str)  # It may be one that the samples leave out.
        key = str(column if is_named else label_key(dict.fromkeys(dataset.columns), column))
        return (
            column_values(dataset, key, rows)
            if reader is FileDataset
            else dataset.column(key)[rows]
        )
    if is_hugging_face(dataset):
        is_transformed = dataset.format["type"] == "custom"
        if is_transformed and (
            not isinstance(column, str) or has_column(dataset[int(rows[0])], column)
        ):
            return None
        names = dataset.format["columns"] if column is None else dataset.column_names
        return stored_column(dataset, label_key(dict.fromkeys(names), column), rows)
    package = reader.__module__.partition(".")[0]
    if package == "torchvision" and reader.__name__ in _TORCHVISION_TARGETS and column in (None, 1):
        targets = _TORCHVISION_TARGETS[reader.__name__](dataset)
        chosen = [targets[row] for row in rows.tolist()]
        transform = dataset.target_transform
        return chosen if transform is None else [transform(target) for target in chosen]
    return None


def stored_columns(dataset: Any) -> Any:
    """Return the tuple or dict of arrays whose rows are the samples, or ``None``."""
    reader = reading_class(dataset)
    if reader is TensorDataset:
        return dataset.tensors
    return dataset.data if reader is ArrayDataset and dataset.batch_transform is None else None


def has_column(sample: object, column: str) -> bool:
    names = sample if isinstance(sample, Mapping) else getattr(sample, "_fields", ())
    return bool(positions_of(column, [str(name) for name in names]))


def label_key(sample: object, column: str | int | None) -> Any:
    """Return the key or position of the label in a sample, or in a container of columns."""
    if not isinstance(sample, Mapping | tuple | list):
        raise TypeError(
            f"a sample must be a tuple or dict that holds its label, not {reprlib.repr(sample)}"
        )
    keys = list(sample) if isinstance(sample, Mapping) else list(range(len(sample)))
    names = [str(name) for name in getattr(sample, "_fields", keys)]
    if isinstance(column, int) and not isinstance(sample, Mapping):
        found = [column % len(keys)] if -len(keys) <= column < len(keys) else []
    else:
        found = positions_of(None if column is None else str(column), names)
    if len(found) == 1:
        return keys[found[0]]
    if column is None and len(keys) == 2 and not isinstance(sample, Mapping):
        return 1
    shown = listed(getattr(sample, "_fields", keys))
    if column is None:
        raise ValueError(f"any of the columns {shown} may hold the labels; say which with column=")
    raise ValueError(f"column is {column!r}, but the dataset's columns are {shown}")
