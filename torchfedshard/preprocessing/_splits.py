"""Reads a labelled split, in any of the forms that ``preprocess`` takes, as arrays."""

import reprlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.types import MapDataset, Numbers
from torchfedshard.datasets._arrays.conversion import exact_array
from torchfedshard.datasets._labels_of import samples_at
from torchfedshard.datasets._reading.description import describe, locate_all
from torchfedshard.datasets._reading.randomness import generator_states
from torchfedshard.datasets._stored_labels import (
    label_key,
    stored_columns,
    stored_labels,
)

LabelledData = tuple[Numbers, Labels] | MapDataset[object]
"""Items with their labels, or a dataset of such pairs."""

_MAX_CHANNELS, _READ_TWICE = 4, 8
_ITEM_NAMES = ("image", "img", "pixel_values", "data", "features", "x")
_TO_TENSOR_STEPS = ("ToTensor", "PILToTensor", "ToImage", "ToDtype")


@dataclass(frozen=True, eq=False)
class Split:
    """Sample ``i`` is ``items[rows[i]]`` and ``labels[i]``, so choosing samples copies no item."""

    name: str
    items: Array
    rows: IntArray
    labels: Array
    is_scaled: bool
    """Whether the values are no longer those of bytes, as after ``ToTensor`` or ``Normalize``."""

    def select(self, chosen: Array) -> "Split":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])


def read_split(source: LabelledData, name: str) -> Split:
    """Images come as ``(N, C, H, W)``."""
    if isinstance(source, tuple | list) and len(source) == 2:
        return _split_of(name, *source)
    stands_for_getitem = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if not stands_for_getitem or isinstance(source, str | dict) or hasattr(source, "ndim"):
        raise _not_pairs_error(name, source)
    source, rows = _selection_of(source)
    if (columns := stored_columns(source)) is not None:
        return _split_of(name, *_pair_of(columns, name)).select(rows)
    if (stored := _stored_split(source, rows, name)) is not None:
        return stored
    if len(source) == 0:
        raise _not_pairs_error(name, source)
    return _read_samples(source, rows, name)


def _selection_of(dataset: MapDataset[object]) -> tuple[MapDataset[object], IntArray]:
    """Return a leaf and its rows if the wrappers only pick those, and else the whole dataset."""
    description = describe(dataset)
    is_plain = not any(each.changes_samples or each.counts_reads for each in description.wrappers)
    if not is_plain or len(description.leaves) > 1:
        return dataset, np.arange(len(dataset), dtype=np.int64)
    parts = locate_all(description, len(dataset))
    return description.leaves[0].dataset, parts[0].rows if parts else np.empty(0, np.int64)


def _stored_split(dataset: MapDataset[object], rows: IntArray, name: str) -> Split | None:
    """Return a torchvision dataset's array of pixels, if that is what it returns."""
    transform, items = getattr(dataset, "transform", None), getattr(dataset, "data", None)
    steps = [] if transform is None else getattr(transform, "transforms", [transform])
    is_plain = hasattr(items, "ndim") and all(type(s).__name__ in _TO_TENSOR_STEPS for s in steps)
    if not is_plain or (labels := stored_labels(dataset, None, rows)) is None:
        return None
    return Split(name, _as_items(items, name), rows, _single(labels, dataset, name), False)


def _read_samples(dataset: MapDataset[object], rows: IntArray, name: str) -> Split:
    if len(rows) == 0:  # Sample 0 shows the shape of an item.
        return _read_samples(dataset, np.zeros(1, np.int64), name).select(rows)
    _refuse_random(dataset, rows[:: -(-len(rows) // _READ_TWICE)], name)
    before = generator_states()
    pairs = [_plain_pair(dataset, sample, name) for sample in samples_at(dataset, rows)]
    items, labels = zip(*pairs, strict=True)
    if generator_states() != before:
        _refuse_random(dataset, rows, name)
    split = _split_of(name, items, _single(labels, dataset, name))
    has_fractions = split.items.dtype.kind == "f" and any((item % 1).any() for item in items)
    return replace(split, is_scaled=split.is_scaled or has_fractions)


def _refuse_random(dataset: MapDataset[object], rows: IntArray, name: str) -> None:
    """Raise if reading draws random numbers, unless the dataset seeds them for each sample."""
    for row in rows.tolist():
        first, second = (
            (_plain_pair(dataset, dataset[row], name)[0].tobytes(), generator_states())
            for _ in range(2)
        )
        if first != second:
            raise ValueError(
                f"reading {name} draws random numbers, so each sample would keep one augmentation "
                "forever; pass it without its random transform, and wrap the results in "
                "TransformedDataset"
            )


def _plain_pair(dataset: MapDataset[object], sample: Any, name: str) -> tuple[Array, object]:
    # A subclass of a torchvision dataset may return more than the pair, such as the index.
    has_more = hasattr(dataset, "target_transform") and type(sample) in (tuple, list)
    item, label = _pair_of(sample[:2] if has_more else sample, name)
    return np.asarray(to_numpy(item)), label


def _single(labels: Any, dataset: Any, name: str) -> Array:
    if len(labels) and np.size(to_numpy(labels[0])) > 1:
        if type(dataset).__name__ != "QMNIST" or dataset.target_transform is not None:
            raise ValueError(
                f"{name} has labels of several numbers, such as {reprlib.repr(labels[0])}; leave "
                "out the target_transform that makes them, and pass one_hot=True if you want that"
            )
        labels = [int(row[0]) for row in labels]  # The digit; the rest describes its writer.
    return _as_plain_labels(labels, name)


def _pair_of(sample: object, name: str) -> tuple[object, object]:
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


def _not_pairs_error(name: str, found: object) -> TypeError:
    return TypeError(
        f"{name} must be (items, labels), or a dataset of such pairs, not {reprlib.repr(found)}"
    )


def _split_of(name: str, items: object, labels: object) -> Split:
    items, labels = _as_items(items, name), _as_plain_labels(labels, name)
    if len(items) != len(labels):
        raise ValueError(
            f"{name} has {len(items)} items and {len(labels)} labels; the first axis of the items "
            "must count the samples"
        )
    is_scaled = items.dtype.kind in "fb" and items.size and 0 <= items.min() <= items.max() <= 1
    return Split(name, items, np.arange(len(items), dtype=np.int64), labels, bool(is_scaled))


def _as_plain_labels(labels: object, name: str) -> Array:
    """Return labels as a loss takes them, and as a file holds them without pickling."""
    array = as_labels(labels, f"{name} labels")
    if array.dtype.kind == "O":
        return np.array(array.tolist())
    return array.astype(np.int64) if np.can_cast(array.dtype, np.int64) else array


def _as_items(items: object, name: str) -> Array:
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
