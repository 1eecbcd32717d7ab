"""Follows a batch's rows through the wrappers to the stored images, and fuses their transforms."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, group_numbers, to_numpy
from torchfedshard._core.threads import thread_count
from torchfedshard.datasets._arrays.gather import gatherer
from torchfedshard.datasets._arrays.indices import Rows, as_rows, rows_within
from torchfedshard.datasets._arrays.joining import joined
from torchfedshard.datasets._arrays.tree import Batch, rebuilt
from torchfedshard.datasets._fused.form import Form, NotFusedError
from torchfedshard.datasets._fused.pipeline import ONE_SOURCE, Pipeline, Source, augmented
from torchfedshard.datasets._reading.description import Description, Leaf, Part, batch_order
from torchfedshard.datasets._reading.randomness import generators_restored
from torchfedshard.datasets._reading.readers import Reader, leaf_reader, reading_class
from torchfedshard.datasets._transformed import (
    TransformedDataset,
    TransformedWrapper,
    transformed_keys,
)

_TORCHVISION = {
    "CIFAR10": ("HWC", "targets"),
    "MNIST": ("HW", "targets"),
    "QMNIST": ("HW", "targets"),
    "STL10": ("CHW", "labels"),
    "SVHN": ("CHW", "labels"),
    "USPS": ("HW", "targets"),
}
"""For each class that defines reading, the axes of an image and the attribute with the labels."""


class _Picked(NamedTuple):
    """One leaf's part of a batch, which lacks only its images."""

    columns: Any
    source: Source
    rows: IntArray
    """The rows of the images in ``source``."""


class _LeafPlan(NamedTuple):
    pick: Callable[[IntArray], _Picked]
    path: tuple[Any, ...]
    """The keys that lead from a batch to its images."""
    result: tuple[torch.dtype, tuple[int, ...]]
    """The type and the shape of a finished image."""
    transforms_labels: bool = False


class Fused:
    """Reads a dataset for one pass. Building it and reading may raise ``NotFusedError``."""

    def __init__(self, description: Description) -> None:
        self._description, self._threads = description, thread_count()
        self._plans = [_plan(leaf) for leaf in description.leaves]
        self.transforms_labels = any(plan.transforms_labels for plan in self._plans)
        if len({(plan.path, plan.result) for plan in self._plans}) > 1:
            raise NotFusedError("the parts of a ConcatDataset give different shapes or types")
        if self.transforms_labels and len(self._plans) > 1:  # It would be called in another order.
            raise NotFusedError("a part of a ConcatDataset has a target_transform")

    def read(self, rows: Rows, offsets: list[int], seeds: list[int]) -> Batch:
        """Return the columns of consecutive batches, each drawn from its seed, as one batch."""
        parts, path = self._description.locate(as_rows(rows)), self._plans[0].path
        picks = list(map(self._pick, parts))
        if len(picks) == 1:
            columns, owners, rows = picks[0].columns, ONE_SOURCE, picks[0].rows
        else:
            if (whole := joined([_replaced(it.columns, path, it.rows) for it in picks])) is None:
                raise NotFusedError("the parts of a ConcatDataset have different columns")
            order = batch_order(parts)
            columns = gatherer(whole)(order)
            owners = group_numbers(np.array([len(it.rows) for it in picks]))[order]
            rows = np.concatenate([it.rows for it in picks])[order]
        sources = [it.source for it in picks]
        images = augmented(sources, owners, rows, offsets, seeds, self._threads)
        self._description.count_reads(parts)
        batch: Batch = _replaced(columns, path, images)
        return batch

    def _pick(self, part: Part) -> _Picked:
        picked = self._plans[part.leaf].pick(part.rows)
        wrappers = self._description.leaves[part.leaf].wrappers
        for wrapper, indices in zip(wrappers, part.indices, strict=True):
            if wrapper.pads:
                if not wrapper.takes_columns(indices):
                    raise NotFusedError("the batch has a padded_sample")
                picked = picked._replace(columns=wrapper.apply_to_columns(picked.columns, indices))
        return picked


def _plan(leaf: Leaf) -> _LeafPlan:
    outer: list[TransformedDataset] = []
    padding: tuple[int, ...] = ()
    for wrapper in leaf.wrappers:
        if wrapper.pads:
            padding += (0,)
        elif isinstance(wrapper, TransformedWrapper) and not padding:
            outer.append(wrapper.dataset)
        elif wrapper.changes_samples:
            raise NotFusedError(f"a {type(wrapper.dataset).__name__} gets more than an image")
    reader, kind = leaf_reader(leaf.dataset), reading_class(leaf.dataset)
    if reader.in_arrays and outer and not reader.draws():
        plan = _of_arrays(reader, outer)
    elif kind and kind.__module__.startswith("torchvision.") and kind.__name__ in _TORCHVISION:
        plan = _of_torchvision(leaf.dataset, kind, outer)
    else:
        name = type(leaf.dataset).__name__
        raise NotFusedError(f"the samples of {name} are not known to be images and a transform")
    return plan._replace(path=padding + plan.path)


def _of_arrays(reader: Reader, outer: list[TransformedDataset]) -> _LeafPlan:
    model: Any = reader.batch([0]) if len(reader.dataset) else None
    key = _transformed_key(outer, model)
    images = model if key is None else model[key]
    axes = "HW" if getattr(images, "ndim", 0) == 3 else "CHW"
    pipeline = Pipeline(outer, Form.of(images, None, axes))

    def pick(rows: IntArray) -> _Picked:
        batch: Any = reader.batch(rows)
        source = pipeline.source(batch if key is None else batch[key])
        return _Picked(batch, source, np.arange(len(rows)))

    return _LeafPlan(pick, () if key is None else (key,), pipeline.program[-2:])


def _of_torchvision(dataset: Any, kind: type, outer: list[TransformedDataset]) -> _LeafPlan:
    if outer and _transformed_key(outer, ("image", "label")) != 0:
        raise NotFusedError("a TransformedDataset transforms the labels")
    axes, labels_name = _TORCHVISION[kind.__name__]
    pipeline = Pipeline([dataset, *outer], Form.of(dataset.data, kind, axes))
    target_transform = dataset.target_transform
    if target_transform is not None and len(dataset):
        with generators_restored():  # This trial raises if the target_transform draws from torch.
            _labels(dataset, kind.__name__, getattr(dataset, labels_name), np.zeros(1, np.int64))

    def pick(rows: IntArray) -> _Picked:
        if dataset.target_transform is not target_transform:
            raise NotFusedError("the target_transform has changed")
        source, rows = pipeline.source(dataset.data), rows_within(rows, len(dataset.data))
        labels = _labels(dataset, kind.__name__, getattr(dataset, labels_name), rows)
        return _Picked((None, labels), source, rows)

    return _LeafPlan(pick, (0,), pipeline.program[-2:], target_transform is not None)


def _labels(dataset: Any, kind: str, stored: Any, rows: IntArray) -> Batch:
    """Return the labels as the dataset gives them, collated."""
    if kind == "QMNIST" and dataset.compat:
        stored = stored[:, 0]
    calls_int = kind != "CIFAR10" and (kind != "QMNIST" or dataset.compat)
    if dataset.target_transform is None and (plain := _integers(stored, rows)) is not None:
        return torch.from_numpy(plain.astype(np.int64, copy=False) if calls_int else plain)

    labels = [int(stored[row]) if calls_int else stored[row] for row in rows.tolist()]
    if dataset.target_transform is not None:
        state = torch.get_rng_state()
        labels = list(map(dataset.target_transform, labels))
        if not torch.equal(state, torch.get_rng_state()):
            raise NotFusedError("the target_transform draws between the images' draws")
    collated: Batch = default_collate(labels)
    return collated


def _integers(stored: Any, rows: IntArray) -> Array | None:
    """Return the labels if they are plain integers, which need no collating."""
    if type(stored) is list:
        return _native.take_ints(stored, rows)
    labels = np.asarray(to_numpy(stored))[rows]
    return labels if labels.dtype.kind in "iu" and labels.ndim == 1 else None


def _transformed_key(outer: list[TransformedDataset], sample: Any) -> Any:
    try:
        found = [transformed_keys(dataset, sample) for dataset in outer]
        (key,) = {key for keys in found for key in ((None,) if keys is None else keys)}
    except ValueError:
        raise NotFusedError("the transforms do not all get one column") from None
    return key


def _replaced(batch: Any, path: tuple[Any, ...], column: Any) -> Any:
    if not path:
        return column
    if type(batch) is tuple and path == (0,):  # The usual case.
        return column, *batch[1:]
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    parts = [_replaced(it, path[1:], column) if key == path[0] else it for key, it in items]
    return rebuilt(batch, parts)
