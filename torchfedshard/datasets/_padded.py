"""Gives a sampler's placeholders something to load."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import Array, IntArray, to_numpy
from torchfedshard.datasets._arrays.gather import as_tensor
from torchfedshard.datasets._arrays.indices import Rows, as_rows
from torchfedshard.datasets._arrays.tree import rebuilt
from torchfedshard.datasets._reading.blocks import FindBlocks
from torchfedshard.datasets._reading.readers import WrapperReader, reads


class PaddedDataset(Dataset[tuple[Any, bool]]):
    """Returns ``(sample, is_real)``, so that placeholders can be left out of a metric.

    A placeholder is an index of at least ``len(dataset)``, as ``tail="pad"`` and ``num_padded``
    yield them.

    Args:
        dataset: A map-style dataset.
        padded_sample: What a placeholder loads; by default sample 0. Its numbers get the types that
            they have in sample 0, and a single number fills an array.

    Raises:
        ValueError: A placeholder is read, and ``padded_sample`` does not fit the dataset's types,
            or is missing for an empty dataset.

    Examples:
        >>> padded = PaddedDataset(["a", "b"])
        >>> len(padded), padded[1], padded[2]
        (2, ('b', True), ('a', False))
    """

    def __init__(self, dataset: Any, padded_sample: Any = None) -> None:
        check_map_style(dataset, also_iterable=True)
        if padded_sample is None and len(dataset) == 0:
            raise ValueError(
                "dataset is empty, so it has no sample 0 to pad with; pass padded_sample"
            )
        self.dataset = dataset
        self.padded_sample = padded_sample

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, bool]:
        index = as_int(index, "index", minimum=-len(self))
        if index < len(self):
            return self.dataset[index % len(self)], True
        if self.padded_sample is None:
            return self.dataset[0], False
        if len(self) == 0:
            return self.padded_sample, False
        return _typed_like(self.padded_sample, self.dataset[0], "padded_sample"), False

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        # Python's default would index on for ever, since no index is out of range.
        return (self[index] for index in range(len(self)))


@reads(PaddedDataset)
class PaddedReader(WrapperReader):
    def samples(self, rows: Rows) -> list[Any]:
        if (plain := self._plain(rows)) is None:
            return super().samples(rows)
        return list(zip(self.inner.samples(plain[0]), plain[1].tolist(), strict=True))

    def batch(self, rows: Rows) -> Any:
        if (plain := self._plain(rows)) is None or (batch := self.inner.batch(plain[0])) is None:
            return None
        return batch, plain[1]

    def block_finder(self) -> FindBlocks | None:
        find = self.inner.block_finder()
        return find and (lambda rows: find(rows[rows < len(self.dataset)]))

    def _plain(self, indices: Rows) -> tuple[IntArray, Array] | None:
        """Return the wrapped dataset's rows and which are real, if it has a row for each index."""
        rows = as_rows(indices)
        is_real = rows < len(self.dataset)
        if (rows < 0).any() or (self.dataset.padded_sample is not None and not is_real.all()):
            return None
        return np.where(is_real, rows, 0), is_real


def _typed_like(value: Any, model: Any, name: str) -> Any:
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
