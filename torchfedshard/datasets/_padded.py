"""Gives a sampler's placeholders something to load."""

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np
import torch
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import IntArray, to_numpy
from torchfedshard._core.types import MapDataset, Sample
from torchfedshard.datasets._arrays.gather import as_tensor
from torchfedshard.datasets._arrays.indices import are_within, rows_within
from torchfedshard.datasets._arrays.tree import Batch, rebuilt
from torchfedshard.datasets._reading.wrappers import Route, Wrapper, describes


class PaddedDataset(Dataset[tuple[Sample, bool]]):
    """Returns ``(sample, is_real)``, so that placeholders can be left out of a metric.

    A placeholder is an index of at least ``len(dataset)``, which a sampler yields under
    ``tail="pad"`` or ``num_padded``.

    Args:
        dataset: A map-style dataset.
        padded_sample: What a placeholder loads; by default sample 0. Its numbers are converted to
            the types that sample 0 has. Where sample 0 has an array, a single number is repeated to
            fill that shape.

    Raises:
        ValueError: A placeholder is read, and ``padded_sample`` does not fit the dataset's types,
            or is missing for an empty dataset.

    Examples:
        >>> padded = PaddedDataset(["a", "b"])
        >>> len(padded), padded[1], padded[2]
        (2, ('b', True), ('a', False))
    """

    def __init__(self, dataset: MapDataset[Sample], padded_sample: object = None) -> None:
        check_map_style(dataset, also_iterable=True)
        if padded_sample is None and len(dataset) == 0:
            raise ValueError(
                "dataset is empty, so it has no sample 0 to pad with; pass padded_sample"
            )
        self.dataset = dataset
        self.padded_sample = padded_sample

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Sample, bool]:
        index = as_int(index, "index", minimum=-len(self))
        if len(self) == 0:
            return cast(Sample, self.padded_sample), False
        is_real = index < len(self)
        return self._with_flag(self.dataset[index % len(self) if is_real else 0], is_real)

    def __iter__(self) -> Iterator[tuple[Sample, bool]]:
        # Python's default iteration would never end, since no index is out of range.
        return (self[index] for index in range(len(self)))

    def _with_flag(self, sample: Sample, is_real: bool) -> tuple[Sample, bool]:
        """Return the sample to yield and its flag. For a placeholder, ``sample`` is sample 0."""
        if is_real or self.padded_sample is None:
            return sample, is_real
        return cast(Sample, _typed_like(self.padded_sample, sample, "padded_sample")), False


@describes(PaddedDataset)
class _PaddedWrapper(Wrapper):
    changes_samples = pads = True

    def is_transparent(self) -> bool:
        return len(self.dataset) > 0  # An empty dataset has no row for a placeholder to lead to.

    def route(self, indices: IntArray) -> list[Route]:
        size = len(self.dataset)
        if not are_within(indices, size):
            indices = rows_within(np.where(indices < size, indices, 0), size)
        return [Route(0, indices)]

    def apply(self, sample: object, index: int) -> object:
        return self.dataset._with_flag(sample, index < len(self.dataset))

    def takes_columns(self, indices: IntArray) -> bool:
        return self.dataset.padded_sample is None or bool((indices < len(self.dataset)).all())

    def apply_to_columns(self, batch: Batch, indices: IntArray) -> Batch:
        return batch, indices < len(self.dataset)


def _typed_like(value: object, model: object, name: str) -> object:
    """Give the numbers in ``value`` the types of those in ``model``, so that batches agree."""
    if isinstance(value, Mapping) and isinstance(model, Mapping):
        return {
            key: _typed_like(part, model.get(key), f"{name}[{key!r}]")
            for key, part in value.items()
        }
    if isinstance(value, tuple | list) and isinstance(model, tuple | list):
        if len(value) != len(model):
            return value
        parts = [_typed_like(part, model[at], f"{name}[{at}]") for at, part in enumerate(value)]
        return rebuilt(model, parts)
    if not isinstance(model, torch.Tensor | np.ndarray | np.generic | int | float):
        return value
    given, wanted = np.asarray(to_numpy(value)), np.asarray(to_numpy(model))
    if given.dtype.kind not in "biuf" or wanted.dtype.kind not in "biufc":
        return value
    with np.errstate(invalid="ignore"):
        typed = np.broadcast_to(given, given.shape or wanted.shape).astype(wanted.dtype)
    if wanted.dtype.kind in "biu" and (typed != given).any():
        raise ValueError(
            f"{name} is {value}, which does not fit the dataset's type {wanted.dtype}; pad with a "
            "value that does"
        )
    if isinstance(model, torch.Tensor):
        return as_tensor(typed).reshape(typed.shape).to(model)
    if isinstance(model, np.ndarray):
        return typed
    return typed[()] if isinstance(model, np.generic) else typed.tolist()
