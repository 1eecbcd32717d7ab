"""A dataset over arrays, which reads a batch with one gather."""

import reprlib
from collections.abc import Callable
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torchfedshard._core.arguments import plain_scalar
from torchfedshard.datasets._arrays.chunks import Arrays, as_arrays
from torchfedshard.datasets._arrays.conversion import as_columns
from torchfedshard.datasets._arrays.gather import as_tensor, gatherer, row_reader
from torchfedshard.datasets._arrays.indices import Indices, Rows, as_rows, outside_error
from torchfedshard.datasets._arrays.memory_maps import MappedView
from torchfedshard.datasets._arrays.tree import (
    Batch,
    Column,
    map_columns,
    named_columns,
    samples_of,
)
from torchfedshard.datasets._reading.randomness import refuse_one_draw_for_all
from torchfedshard.datasets._reading.readers import Reader, reads

_first: Callable[[Any], object] = itemgetter(0)
_TRIAL_SIZE = 5
"""The least size of the trial batch. It exceeds an image's channels, so the two axes differ."""


class ArrayDataset(Dataset[Any]):
    """Sample ``i`` is row ``i`` of each array. Our loaders read a batch with one gather.

    Samples and batches have the structure of ``data``. Their values are copies: tensors for arrays
    of numbers, and ``str`` or ``bytes`` for arrays of text. Indexing with a slice or a list of
    indices gives a batch.

    Args:
        data: An array, or a tuple or dict of arrays of one length: tensors, NumPy arrays or memory
            maps. The arrays are not copied. A spawned worker maps a memory map's file itself,
            unless the map is copy-on-write or the file has been replaced. Do not replace the file
            while workers start.
        batch_transform: Takes a whole batch and returns one of the same length. A single sample
            goes through it as a batch of one. To augment samples, use ``TransformedDataset``. If
            torchvision is imported, the constructor calls the function once, on a few copies of
            sample 0, to check it for random steps.

    Raises:
        TypeError: If an array is sparse, comes from h5py or Zarr, or holds neither strings nor
            numbers of a type that torch supports.
        ValueError: If the lengths differ, a table or list would lose digits as one array, or
            ``batch_transform`` has a torchvision step that would make one random draw for a whole
            batch.

    Examples:
        >>> dataset = ArrayDataset({"x": np.eye(3), "y": np.array([7, 8, 9])})
        >>> len(dataset), dataset[1]["y"], dataset[[2, 0]]["y"]
        (3, tensor(8), tensor([9, 7]))
    """

    def __init__(
        self, data: Batch, *, batch_transform: Callable[[Any], object] | None = None
    ) -> None:
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(
                f"batch_transform must be a function, not {reprlib.repr(batch_transform)}"
            )
        self._batch_transform = batch_transform
        self._set_data(as_columns(data))
        if batch_transform is not None and self._size:
            lengths = {n for _, each in named_columns(self._data, "") for n in each.shape[1:]}
            size = next(n for n in count(_TRIAL_SIZE) if n not in lengths)
            refuse_one_draw_for_all(lambda: self._batch([0] * size), size)

    @property
    def data(self) -> Batch:
        """The arrays, in the structure that was passed."""
        data: Batch = map_columns(lambda column: column, self._data)
        return data

    @property
    def batch_transform(self) -> Callable[[Any], object] | None:
        """The function that every batch goes through, if any."""
        return self._batch_transform

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int | slice | Indices) -> Any:
        # A stock loader passes an int for every sample, so this case comes before the checks.
        if type(index) is int and self._read_row is not None and 0 <= index < self._size:
            return self._read_row(index)
        if isinstance(index, slice):
            return self._batch(np.arange(*index.indices(self._size), dtype=np.int64))
        if isinstance(index, tuple):
            raise TypeError(
                f"index must pick samples, not be the tuple {index}; to pick along other axes, "
                "index .data"
            )
        index = plain_scalar(index)
        if hasattr(index, "__len__"):
            return self._batch(as_rows(index))
        return map_columns(_first, self._batch([index] if type(index) is int else as_rows([index])))

    def __repr__(self) -> str:
        columns = ", ".join(
            f"{name}: {str(column.dtype).removeprefix('torch.')} {tuple(column.shape[1:])}"
            for name, column in named_columns(self._data, "data")
        )
        return f"ArrayDataset({self._size:,} samples; {columns})"

    def __getstate__(self) -> dict[str, object]:
        def picklable(column: object) -> object:
            view = self._views[id(column)]
            return view if view is not None and view.is_current() else column

        state = vars(self) | {"_data": map_columns(picklable, self._data)}
        del state["_views"], state["_gather"], state["_read_row"]
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._set_data(self._data)

    def __copy__(self) -> "ArrayDataset":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def _set_data(self, data: object) -> None:
        (first_name, first), *others = columns = list(named_columns(data, "data"))
        for name, column in others:
            if len(column) != len(first):
                raise ValueError(
                    f"{name} has {len(column)} rows, but {first_name} has {len(first)}; the first "
                    "axis of every array must count the samples"
                )
        self._data, self._size = data, len(first)
        self._views = {id(column): MappedView.of(column) for _, column in columns}
        self._gather = gatherer(data)
        self._read_row = row_reader(data) if self._batch_transform is None else None

    def _batch(self, rows: Rows) -> Batch:
        try:
            batch: Batch = self._gather(rows)
        except IndexError:
            raise outside_error(as_rows(rows), self._size) from None
        return batch if self._batch_transform is None else self._transform(batch, len(rows))

    def _transform(self, batch: Batch, size: int) -> Batch:
        assert self._batch_transform is not None
        return _as_batch(self._batch_transform(batch), size)


def as_batch_of(dataset: ArrayDataset, columns: Batch, size: int) -> Batch:
    """Turn rows that were gathered elsewhere into the batch that ``dataset`` would return."""
    batch = _as_batch(columns, size)
    return batch if dataset.batch_transform is None else dataset._transform(batch, size)


@reads(ArrayDataset)
class ArrayReader(Reader):
    in_arrays = True
    dataset: ArrayDataset

    def samples(self, rows: Rows) -> list[object]:
        return samples_of(self.batch(rows)) if len(rows) else []

    def batch(self, rows: Rows) -> Batch:
        return self.dataset._batch(rows)

    def arrays(self) -> Arrays | None:
        return as_arrays(self.dataset._data, self.dataset._transform if self.draws() else None)

    def draws(self) -> bool:
        return self.dataset.batch_transform is not None

    def reads_together(self) -> bool:
        return True  # A ``batch_transform`` must get all of the batch's rows at once.


def _as_batch(columns: object, size: int) -> Batch:
    batch: Batch = map_columns(lambda column: _as_batch_column(column, size), columns)
    return batch


def _as_batch_column(column: object, size: int) -> Column:
    if isinstance(column, np.ndarray) and column.ndim:
        numeric = column.dtype.kind in "biufc"
        column = as_tensor(column) if numeric else column.tolist()
    if isinstance(column, torch.Tensor):
        if column.shape[:1] == (size,):
            return column
        found = f"a tensor of shape {tuple(column.shape)}"
    elif isinstance(column, list | tuple) and len(column) == size:
        return column
    else:
        found = reprlib.repr(column)
    raise ValueError(
        f"batch_transform returned {found} for a batch of {size}; it must return arrays with one "
        "row per sample, alone or in a tuple or dict"
    )
