"""Follows a batch's rows through the wrappers to the stored images, and fuses their transforms."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard._core.threads import thread_count
from torchfedshard.datasets._arrays.gather import gatherer
from torchfedshard.datasets._arrays.indices import Rows, as_rows
from torchfedshard.datasets._arrays.tree import rebuilt
from torchfedshard.datasets._audited import AuditedReader
from torchfedshard.datasets._concat import ConcatReader, _joined
from torchfedshard.datasets._fused.form import Form, NotFusedError
from torchfedshard.datasets._fused.pipeline import ONE_SOURCE, Pipeline, Source, augmented
from torchfedshard.datasets._padded import PaddedReader
from torchfedshard.datasets._reading.readers import Reader, reading_class
from torchfedshard.datasets._subset import SubsetReader
from torchfedshard.datasets._transformed import TransformedReader, transformed_key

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
    """A batch that lacks only its images."""

    columns: Any
    sources: list[Source]
    owners: IntArray
    rows: IntArray
    audits: tuple[tuple[Any, IntArray], ...] = ()
    """The reads to count once the batch is certain, as the ordinary path would count them again."""


class _Plan(NamedTuple):
    pick: Callable[[IntArray], _Picked]
    path: tuple[Any, ...]
    """The keys that lead from a batch to its images."""
    result: tuple[torch.dtype, tuple[int, ...]]
    """The type and the shape of a finished image."""
    transforms_labels: bool = False


class Fused:
    """Reads a dataset for one pass. Building it and reading may raise ``NotFusedError``."""

    def __init__(self, reader: Reader) -> None:
        self._plan, self._threads = _plan(reader, []), thread_count()
        self.transforms_labels = self._plan.transforms_labels

    def read(self, rows: Rows, offsets: list[int], seeds: list[int]) -> Any:
        """Return the columns of consecutive batches, each drawn from its seed, as one batch."""
        columns, sources, owners, rows, audits = self._plan.pick(as_rows(rows))
        images = augmented(sources, owners, rows, offsets, seeds, self._threads)
        for dataset, own in audits:
            dataset._count(own)
        return _replaced(columns, self._plan.path, images)


def _plan(reader: Reader, outer: list[Any]) -> _Plan:
    """``outer`` has each ``TransformedDataset`` around the reader's dataset, innermost first."""
    if isinstance(reader, TransformedReader):
        return _plan(reader.inner, [reader.dataset, *outer])
    if isinstance(reader, SubsetReader):
        inner = _plan(reader.inner, outer)
        return inner._replace(pick=lambda rows: inner.pick(reader.inner_rows(rows)))
    if isinstance(reader, AuditedReader):
        return _audited(reader, _plan(reader.inner, outer))
    if isinstance(reader, PaddedReader) and not outer:
        return _padded(reader, _plan(reader.inner, outer))
    if isinstance(reader, ConcatReader):
        return _concatenated(reader, [_plan(part, outer) for part in reader.parts])
    if reader.in_arrays and outer and not reader.draws():
        return _of_arrays(reader, outer)
    kind = reading_class(reader.dataset)
    if kind and kind.__module__.startswith("torchvision.") and kind.__name__ in _TORCHVISION:
        return _of_torchvision(reader.dataset, kind, outer)
    name = type(reader.dataset).__name__
    raise NotFusedError(f"the samples of {name} are not known to be stored images and a transform")


def _audited(reader: AuditedReader, inner: _Plan) -> _Plan:
    def pick(rows: IntArray) -> _Picked:
        picked = inner.pick(rows)
        return picked._replace(audits=(*picked.audits, (reader.dataset, rows)))

    return inner._replace(pick=pick)


def _padded(reader: PaddedReader, inner: _Plan) -> _Plan:
    def pick(rows: IntArray) -> _Picked:
        if (plain := reader._plain(rows)) is None:
            raise NotFusedError("the batch has a padded_sample")
        picked = inner.pick(plain[0])
        return picked._replace(columns=(picked.columns, plain[1]))

    return inner._replace(pick=pick, path=(0, *inner.path))


def _concatenated(reader: ConcatReader, parts: list[_Plan]) -> _Plan:
    if len({(part.path, part.result) for part in parts}) > 1:
        raise NotFusedError("the parts of a ConcatDataset give different shapes or types")
    if any(part.transforms_labels for part in parts):  # It would be called in another order.
        raise NotFusedError("a part of a ConcatDataset has a target_transform")
    plans, path = dict(zip(reader.parts, parts, strict=True)), parts[0].path

    def pick(rows: IntArray) -> _Picked:
        by_part, places = reader.split(rows)
        picks = [plans[part].pick(own) for part, own in by_part]
        if (columns := _joined([_replaced(it.columns, path, it.rows) for it in picks])) is None:
            raise NotFusedError("the parts of a ConcatDataset have different columns")
        firsts = accumulate((len(it.sources) for it in picks), initial=0)
        owners = [
            first + (it.owners if len(it.owners) else np.zeros_like(it.rows))
            for it, first in zip(picks, firsts, strict=False)
        ]
        return _Picked(
            gatherer(columns)(places),
            [source for it in picks for source in it.sources],
            np.concatenate(owners)[places],
            np.concatenate([it.rows for it in picks])[places],
            tuple(audit for it in picks for audit in it.audits),
        )

    return parts[0]._replace(pick=pick)


def _of_arrays(reader: Reader, outer: list[Any]) -> _Plan:
    model: Any = reader.batch([0]) if len(reader.dataset) else None
    key = _transformed_key(outer, model)
    images = model if key is None else model[key]
    axes = "HW" if getattr(images, "ndim", 0) == 3 else "CHW"
    pipeline = Pipeline(outer, Form.of(images, None, axes))

    def pick(rows: IntArray) -> _Picked:
        batch = reader.batch(rows)
        source = pipeline.source(batch if key is None else batch[key])
        return _Picked(batch, [source], ONE_SOURCE, np.arange(len(rows)))

    return _Plan(pick, () if key is None else (key,), pipeline.program[-2:])


def _of_torchvision(dataset: Any, kind: type, outer: list[Any]) -> _Plan:
    if outer and _transformed_key(outer, ("image", "label")) != 0:
        raise NotFusedError("a TransformedDataset transforms the labels")
    axes, labels_name = _TORCHVISION[kind.__name__]
    pipeline = Pipeline([dataset, *outer], Form.of(dataset.data, kind, axes))
    target_transform = dataset.target_transform

    def pick(rows: IntArray) -> _Picked:
        if dataset.target_transform is not target_transform:
            raise NotFusedError("the target_transform has changed")
        source = pipeline.source(dataset.data)
        labels = _labels(dataset, kind.__name__, getattr(dataset, labels_name), rows)
        return _Picked((None, labels), [source], ONE_SOURCE, rows)

    return _Plan(pick, (0,), pipeline.program[-2:], target_transform is not None)


def _labels(dataset: Any, kind: str, stored: Any, rows: IntArray) -> torch.Tensor:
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
    if not isinstance(collated := default_collate(labels), torch.Tensor):
        raise NotFusedError("the labels are not numbers")
    return collated


def _integers(stored: Any, rows: IntArray) -> Array | None:
    """Return the labels if they are plain integers, which need no collating."""
    if type(stored) is list:
        return _native.take_ints(stored, rows)
    labels = np.asarray(to_numpy(stored))[rows]
    return labels if labels.dtype.kind in "iu" and labels.ndim == 1 else None


def _transformed_key(outer: list[Any], sample: Any) -> Any:
    try:
        (key,) = {transformed_key(dataset, sample) for dataset in outer}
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
