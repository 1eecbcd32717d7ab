"""Reads a labelled split, in any of the forms that ``preprocess`` takes, as arrays."""

import reprlib
import warnings
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard._core.labels import as_labels
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._columns import exact_array
from torchfedshard.datasets._labels_of import samples_at, subset_rows
from torchfedshard.datasets._readers import reading_class
from torchfedshard.datasets._stored_labels import (
    label_key,
    stored_columns,
    stored_labels,
)

_MAX_CHANNELS = 4
_ITEM_NAMES = ("image", "img", "pixel_values", "data", "features", "x")
_TO_TENSOR_STEPS = ("ToTensor", "PILToTensor", "ToImage", "ToDtype")


@dataclass(frozen=True, eq=False)
class Split:
    """Sample ``i`` is ``items[rows[i]]`` and ``labels[i]``, so choosing samples copies no item."""

    name: str
    items: Array
    rows: IntArray
    labels: Array
    is_scaled: bool = False
    """Whether a dataset has already mapped the values to [0, 1], as ``ToTensor`` does."""

    def select(self, chosen: Array) -> "Split":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])


def read_split(source: Any, name: str) -> Split:
    """Images come as ``(N, C, H, W)``."""
    if isinstance(source, tuple | list) and len(source) == 2:
        return _split_of(name, *source)
    if not hasattr(source, "__getitem__") and (items := _stored_items(source)) is not None:
        return _split_of(name, items, _label_attribute(source))
    is_indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if not is_indexed or isinstance(source, str | dict) or hasattr(source, "ndim"):
        raise _not_pairs_error(name, source)
    rows = np.arange(len(source), dtype=np.int64)
    while reading_class(source) is Subset:
        source, rows = source.dataset, subset_rows(source, rows)
    if (columns := stored_columns(source)) is not None:
        return _split_of(name, *_pair_of(columns, name)).select(rows)
    if type(source) is ArrayDataset:  # Its batch_transform gets all samples at once.
        items, labels = _pair_of(source[rows], name)
        return _split_of_samples(name, items, labels)
    if len(source) == 0 and _stored_items(source) is None:
        raise _not_pairs_error(name, source)
    return _read_dataset(source, rows, name)


def _read_dataset(dataset: Any, rows: IntArray, name: str) -> Split:
    """Labels are always what the dataset returns. Stored items are read without ``transform``."""
    stored = _stored_items(dataset)
    if stored is None or len(stored) != len(dataset):
        return _read_samples(dataset, rows, name)
    transform = getattr(dataset, "transform", None)
    steps = [] if transform is None else getattr(transform, "transforms", [transform])
    skipped = "transform" if any(type(s).__name__ not in _TO_TENSOR_STEPS for s in steps) else None
    labels = stored_labels(dataset, None, rows)
    if labels is None:  # It has a __getitem__ of its own, which may change or reorder anything.
        if not skipped:
            split = _read_samples(dataset, rows, name)
            is_normalised = split.items.dtype.kind == "f" and not split.is_scaled
            if not is_normalised or to_numpy(stored).dtype.kind == "f":
                return split
            skipped, labels = "conversion to floats", split.labels
        else:
            labels = [label for _, label in _pairs_at(dataset, rows, name)]
        if not _follow_stored_labels(_as_plain_labels(labels, name), dataset, rows):
            return _read_samples(dataset, rows, name)
    elif type(dataset).__name__ == "QMNIST" and not dataset.compat and not dataset.target_transform:
        labels = [int(row[0]) for row in labels]  # The digit; the rest describes its writer.
    elif len(labels) and np.size(to_numpy(labels[0])) > 1:  # No scheme takes one-hot rows.
        targets = np.asarray(to_numpy(_label_attribute(dataset)))
        skipped, labels = "target_transform", targets.reshape(len(targets), -1)[rows, 0]
    if skipped:
        warnings.warn(
            f"preprocess reads the stored arrays of {name} and does not apply its {skipped}; "
            "apply that to the result, or pass (items, labels)",
            stacklevel=4,
        )
    return Split(name, _as_items(stored, name), rows, _as_plain_labels(labels, name))


def _follow_stored_labels(labels: Array, dataset: Any, rows: IntArray) -> bool:
    """Whether each stored label became one label. If not, the stored items may not match them."""
    stored = list(map(str, np.asarray(to_numpy(_label_attribute(dataset)))[rows].tolist()))
    return len(set(zip(stored, labels.tolist(), strict=True))) == len(set(stored))


def _stored_items(dataset: Any) -> Any:
    data = None if _label_attribute(dataset) is None else getattr(dataset, "data", None)
    return data if hasattr(data, "ndim") else None


def _label_attribute(dataset: Any) -> Any:
    return getattr(dataset, "targets", getattr(dataset, "labels", None))


def _read_samples(dataset: Any, rows: IntArray, name: str) -> Split:
    if len(rows) == 0:  # Sample 0 shows the shape of an item.
        return _read_samples(dataset, np.zeros(1, np.int64), name).select(rows)
    pairs = [(np.asarray(to_numpy(item)), label) for item, label in _pairs_at(dataset, rows, name)]
    return _split_of_samples(name, *zip(*pairs, strict=True))


def _pairs_at(dataset: Any, rows: IntArray, name: str) -> Iterator[tuple[Any, Any]]:
    # A dataset with stored arrays may return more than the pair, such as the index.
    length = None if _stored_items(dataset) is None else 2
    for sample in samples_at(dataset, rows):
        yield _pair_of(sample[:length] if type(sample) in (tuple, list) else sample, name)


def _pair_of(sample: Any, name: str) -> tuple[Any, Any]:
    """Return the item and the label of a sample, or the arrays of those among stored columns."""
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return sample[0], sample[1]
    if not isinstance(sample, Mapping):
        raise _not_pairs_error(name, sample)
    try:
        label = label_key(sample, None)
        others = [key for key in sample if key != label]
        (item,) = others if len(others) == 1 else (key for key in others if key in _ITEM_NAMES)
    except ValueError:
        raise ValueError(
            f"{name} has the columns {reprlib.repr(list(sample))}, and it is not evident which are "
            "the item and the label; keep only those two, and name the second 'label'"
        ) from None
    return sample[item], sample[label]


def _not_pairs_error(name: str, found: Any) -> TypeError:
    return TypeError(
        f"{name} must be (items, labels), or a dataset of such pairs, not {reprlib.repr(found)}"
    )


def _split_of_samples(name: str, items: Any, labels: Any) -> Split:
    split = _split_of(name, items, labels)
    values = split.items
    is_scaled = values.dtype.kind == "f" and values.size and 0 <= values.min() <= values.max() <= 1
    return replace(split, is_scaled=bool(is_scaled))


def _split_of(name: str, items: Any, labels: Any) -> Split:
    items, labels = _as_items(items, name), _as_plain_labels(labels, name)
    if len(items) != len(labels):
        raise ValueError(
            f"{name} has {len(items)} items and {len(labels)} labels; the first axis of the items "
            "must count the samples"
        )
    return Split(name, items, np.arange(len(items), dtype=np.int64), labels)


def _as_plain_labels(labels: Any, name: str) -> Array:
    """Return labels as a loss takes them, and as a file holds them without pickling."""
    array = as_labels(labels, f"{name} labels")
    if array.dtype.kind == "O":
        return np.array(array.tolist())
    return array.astype(np.int64) if np.can_cast(array.dtype, np.int64) else array


def _as_items(items: Any, name: str) -> Array:
    if isinstance(items, list | tuple):
        items = [np.asarray(to_numpy(item)) for item in items]
        if len(shapes := {item.shape for item in items}) > 1:
            raise ValueError(
                f"{name} has items of different shapes, such as {shapes.pop()} and {shapes.pop()}; "
                "resize them to one"
            )
    array = exact_array(to_numpy(items), f"{name} items")
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise TypeError(f"{name} items must be an array of numbers, not {reprlib.repr(items)}")
    if array.ndim == 3:
        return array[:, None]
    if array.ndim == 4 and array.shape[3] <= _MAX_CHANNELS < array.shape[1]:
        return array.transpose(0, 3, 1, 2)
    return array
