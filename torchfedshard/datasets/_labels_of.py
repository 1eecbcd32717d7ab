"""The labels of a dataset, through its wrappers."""

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from tqdm import tqdm

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray, offsets_of
from torchfedshard._core.labels import as_labels
from torchfedshard.datasets._arrays.indices import as_rows
from torchfedshard.datasets._padded import PaddedDataset
from torchfedshard.datasets._reading.readers import reader_of, reading_class
from torchfedshard.datasets._stored_labels import label_key, stored_labels
from torchfedshard.datasets._transformed import TransformedDataset, transformed_key

_SAMPLES_AT_ONCE = 64
_QUIET_SECONDS = 2


def labels_of(dataset: Any, column: str | int | None = None) -> Array:
    """Return the label of each sample, as ``dataset[i]`` gives it.

    Stored labels are used only where they are what the dataset returns. Otherwise the samples are
    read, with a progress bar if that takes more than two seconds.

    Args:
        dataset: A map-style dataset, such as a torchvision, Hugging Face, tensor, array or
            MindRecord dataset. It may be nested in ``Subset``, ``ConcatDataset`` and our wrappers.
        column: The label's key in a dict sample, or its position in a tuple. By default it is the
            second of a pair, or the key with a usual name such as ``label``.

    Returns:
        A new array with one row per sample: int64 for integers, float64 for floats, and objects
        for strings. Labels that are vectors, such as multi-hot rows, give a matrix.

    Raises:
        TypeError: If the dataset is not map-style, or its samples are not tuples or dicts.
        ValueError: If the column is absent or not evident, or if the labels are missing, of mixed
            types or of different lengths.

    Examples:
        >>> pairs = [("a.png", 7), ("b.png", 8), ("c.png", 9)]
        >>> labels_of(ConcatDataset([Subset(pairs, [2, 0]), pairs]))
        array([9, 7, 7, 8, 9])
    """
    if isinstance(dataset, dict):
        raise TypeError(f"dataset is a dict of {reprlib.repr(list(dataset))}; pass one of those")
    check_map_style(dataset)
    if column is not None and not isinstance(column, str):
        column = as_int(column, "column", minimum=-MAX_INDEX)
    return _as_array(_labels_at(dataset, column, np.arange(len(dataset), dtype=np.int64)))


def samples_at(dataset: Any, rows: IntArray) -> Iterator[Any]:
    """Yield these samples, and show progress once that has taken a while."""
    reader = reader_of(dataset)
    with tqdm(total=len(rows), desc="Reading", unit=" samples", delay=_QUIET_SECONDS) as bar:
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            samples = reader.samples(rows[start : start + _SAMPLES_AT_ONCE])
            yield from samples
            bar.update(len(samples))


def subset_rows(subset: Subset[Any], rows: IntArray) -> IntArray:
    """Return where these samples of ``subset`` are in the dataset that it wraps."""
    inner, size = as_rows(subset.indices)[rows], len(subset.dataset)  # type: ignore[arg-type]
    if len(outside := inner[(inner < -size) | (inner >= size)]):
        raise ValueError(f"a Subset has the index {outside[0]}, but its dataset has {size} samples")
    return np.where(inner < 0, inner + size, inner)


def _labels_at(dataset: Any, column: str | int | None, rows: IntArray) -> Any:
    reader = reading_class(dataset)
    if len(rows) == 0:
        return []
    if reader is Subset:
        return _labels_at(dataset.dataset, column, subset_rows(dataset, rows))
    if reader is PaddedDataset or (reader is TransformedDataset and _keeps_label(dataset, column)):
        return _labels_at(dataset.dataset, column, rows)
    if reader is ConcatDataset:
        return _concatenated_labels(dataset, column, rows)
    if (labels := stored_labels(dataset, column, rows)) is not None:
        return labels
    labels, key = [], None
    for sample in samples_at(dataset, rows):
        key = label_key(sample, column) if key is None else key
        labels.append(_plain(sample[key]))  # A view would keep its whole sample in memory.
    return labels


def _keeps_label(dataset: TransformedDataset, column: str | int | None) -> bool:
    sample = dataset.dataset[0]
    key = transformed_key(dataset, sample)
    return key is not None and key != label_key(sample, column)


def _concatenated_labels(dataset: Any, column: str | int | None, rows: IntArray) -> Array:
    starts = np.array([0, *dataset.cumulative_sizes])
    owners = starts.searchsorted(rows, "right") - 1
    order = np.argsort(owners, kind="stable")
    groups = np.split(rows[order], offsets_of(np.bincount(owners))[1:-1])
    parts = [
        _as_array(_labels_at(dataset.datasets[number], column, group - starts[number]))
        for number, group in enumerate(groups)
        if len(group)
    ]
    if len({(part.dtype, part.shape[1:]) for part in parts}) == 1 and parts[0].dtype != object:
        joined = np.concatenate(parts)
    else:  # NumPy would turn numbers beside strings into strings.
        joined = _as_array([label for part in parts for label in part.tolist()])
    labels = np.empty_like(joined)
    labels[order] = joined
    return labels


def _as_array(labels: Any) -> Array:
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "biuf":
        labels = _from_objects([_plain(label) for label in labels])
    array: Array = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if array.dtype.kind == "f":
        return array.astype(np.float64, copy=False)
    is_integer = array.dtype.kind in "iu" and array.max(initial=0) <= MAX_INDEX
    return array.astype(np.int64, copy=False) if is_integer else array


def _from_objects(labels: list[Any]) -> Array:
    types = set(map(type, labels))
    if float in types and types <= {int, float}:
        return np.array(labels, np.float64)
    if types and types <= {list, tuple}:
        if len(lengths := set(map(len, labels))) > 1:
            raise ValueError(
                f"the labels have from {min(lengths)} to {max(lengths)} values each; make them "
                "multi-hot rows of one length, or pass another column"
            )
        if (table := np.array(labels)).dtype.kind in "biuf":
            return table
    return as_labels(labels, "the dataset's labels")


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label
