"""The labels of a dataset, through its wrappers."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import MAX_INDEX, Array, IntArray
from torchfedshard._core.labels import as_labels
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._reading.description import (
    Description,
    Leaf,
    Part,
    batch_order,
    describe,
    locate_all,
)
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.datasets._stored_labels import has_column, label_key, stored_labels

_SAMPLES_AT_ONCE = 64
_QUIET_SECONDS = 2


def labels_of(dataset: MapDataset[object], column: str | int | None = None) -> Array:
    """Return the label of each sample, as ``dataset[i]`` gives it.

    If the dataset's stored labels are known to equal those that it returns, no sample is loaded.
    Otherwise the samples are read, with a progress bar if that takes more than two seconds.

    Args:
        dataset: A map-style dataset, such as a torchvision, Hugging Face, tensor, array or
            MindRecord dataset. It may be nested in ``Subset``, ``ConcatDataset`` and our wrappers.
        column: The label's key in a dict sample, or its position in a tuple. By default, the label
            is the second item of a pair, or has a usual name such as ``label``. If you name a
            column that a transform drops, its stored values are returned.

    Returns:
        A new array with one row per sample: int64 for integers, float64 for floats, and objects
        for strings. Labels that are vectors, such as multi-hot rows, give a matrix.

    Raises:
        TypeError: If the dataset is not map-style, or its samples are not tuples or dicts.
        ValueError: If the column is absent or not evident, or if the labels are missing, of mixed
            types or of different lengths.

    Examples:
        >>> from torch.utils.data import ConcatDataset, Subset
        >>> pairs = [("a.png", 7), ("b.png", 8), ("c.png", 9)]
        >>> labels_of(ConcatDataset([Subset(pairs, [2, 0]), pairs]))
        array([9, 7, 7, 8, 9])
    """
    if isinstance(dataset, dict):
        raise TypeError(
            f"dataset is a dict of {reprlib.repr(list(dataset))}; pass one of its datasets"
        )
    check_map_style(dataset)
    if column is not None and not isinstance(column, str):
        column = as_int(column, "column", minimum=-MAX_INDEX)
    description = describe(dataset)
    parts = locate_all(description, len(dataset))
    labels = [_as_array(_labels_of_part(dataset, description, part, column)) for part in parts]
    if len(labels) <= 1:
        return labels[0] if labels else _as_array([])
    if len({(each.dtype, each.shape[1:]) for each in labels}) == 1 and labels[0].dtype != object:
        together = np.concatenate(labels)
    else:  # NumPy would turn numbers beside strings into strings.
        together = _as_array([label for each in labels for label in each.tolist()])
    in_order: Array = together[batch_order(parts)]
    return in_order


def samples_at(dataset: MapDataset[object], rows: IntArray) -> Iterator[Any]:
    """Yield these samples, and show progress once that has taken a while."""
    reader = reader_of(dataset)
    with tqdm(total=len(rows), desc="Reading", unit=" samples", delay=_QUIET_SECONDS) as bar:
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            samples = reader.samples(rows[start : start + _SAMPLES_AT_ONCE])
            yield from samples
            bar.update(len(samples))


def _labels_of_part(
    dataset: MapDataset[object], description: Description, part: Part, column: str | int | None
) -> Array | Sequence[object]:
    leaf = description.leaves[part.leaf]
    is_transformed = _may_change_label(leaf, int(part.rows[0]), column)
    # If the transform drops the column, the stored column is used.
    if is_transformed and isinstance(column, str):
        is_transformed = has_column(next(_outer_samples(dataset, leaf, part.places[:1])), column)
    if is_transformed:
        samples = _outer_samples(dataset, leaf, part.places)
    elif (stored := stored_labels(leaf.dataset, column, part.rows)) is not None:
        return stored
    else:
        samples = samples_at(leaf.dataset, part.rows)
    labels, key = [], None
    for sample in samples:
        key = label_key(sample, column) if key is None else key
        labels.append(_plain(sample[key]))  # A view would keep its whole sample in memory.
    return labels


def _outer_samples(dataset: MapDataset[object], leaf: Leaf, places: IntArray) -> Iterator[Any]:
    """Yield the samples of ``dataset`` that come from ``leaf``, without any ``is_real`` flag."""
    samples = samples_at(dataset, places)
    for wrapper in leaf.wrappers:
        if wrapper.pads:
            samples = (sample for sample, _ in samples)
    return samples


def _may_change_label(leaf: Leaf, row: int, column: str | int | None) -> bool:
    """Whether a transform on the way from ``leaf`` gets the label of the sample at ``row``."""
    if not any(wrapper.runs_users_code for wrapper in leaf.wrappers):
        return False
    sample, is_padded = leaf.dataset[row], False
    for wrapper in leaf.wrappers:
        is_padded |= wrapper.pads
        if wrapper.runs_users_code:
            changed = None if is_padded else wrapper.changed_keys(sample)
            if changed is None or label_key(sample, column) in changed:
                return True
    return False


def _as_array(labels: Array | Sequence[object]) -> Array:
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


def _plain(label: object) -> object:
    return label.tolist() if hasattr(label, "tolist") else label
