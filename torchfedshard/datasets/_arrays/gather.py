"""Chooses, once, the fastest way to read a batch from some arrays."""

from collections.abc import Callable

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._arrays.indices import Rows, as_rows, rows_within
from torchfedshard.datasets._arrays.tree import Batch, parts_of, rebuilt

Gather = Callable[[Rows], Batch]


def gatherer(data: object) -> Gather:
    """Return a function from rows to their batch, which has the structure of ``data``."""
    if not isinstance(data, tuple | dict):
        if table_of(data) is None:
            return indexer(data)
        gather_one = _native_gatherer([data])
        return lambda rows: gather_one(rows)[0]

    parts = list(data.values() if isinstance(data, dict) else data)
    if all(table_of(part) is not None for part in parts):
        gather = _native_gatherer(parts)
        return gather if type(data) is tuple else lambda rows: rebuilt(data, list(gather(rows)))
    gatherers = [gatherer(part) for part in parts]
    return lambda rows: rebuilt(data, [gather_part(rows) for gather_part in gatherers])


def as_tensor(array: Array) -> torch.Tensor:
    """Convert an array of numbers in any layout and byte order."""
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    # NumPy has two types for some sizes, such as uint64 and ulonglong, and torch knows only one.
    return torch.from_numpy(native.view(native.dtype.str))


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """Return a copy of a small array on ``device``, without waiting for the work queued there."""
    tensor = torch.from_numpy(array.copy())
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_rows(rows: IntArray, size: int, device: torch.device) -> torch.Tensor:
    """Return ``rows`` on ``device``, or raise ``IndexError`` if one lies outside ``size`` rows.

    A GPU would report a bad index only later, by an assertion that leaves the device unusable.
    """
    return upload(rows_within(rows, size), device)


def table_of(column: object) -> Array | None:
    """Return a column as an array that the native gather can read, or else ``None``."""
    if isinstance(column, torch.Tensor):
        try:
            column = column.numpy()
        except (TypeError, RuntimeError):  # On a GPU, with a gradient, or of a type NumPy lacks.
            return None
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "biufc":
        return None
    is_plain = column.flags.c_contiguous and column.dtype.isnative
    return column.view(column.dtype.str) if is_plain else None  # `as_tensor` explains the view.


def row_reader(data: object) -> Callable[[int], object] | None:
    """Return a function that copies one sample, or ``None`` unless all columns are plain.

    A stock loader calls this function for every sample. It takes half the time of gathering a batch
    of one.
    """
    is_container = isinstance(data, tuple | dict)
    columns = list(parts_of(data)) if is_container else [data]
    if any(table_of(column) is None for column in columns):
        return None
    current_tables, take_row, from_numpy = _tables_of(columns), _native.take_row, torch.from_numpy

    def read_columns(row: int) -> tuple[torch.Tensor, ...]:
        return take_row(current_tables(), row, from_numpy)

    if type(data) is tuple:
        return read_columns
    if is_container:
        return lambda row: rebuilt(data, read_columns(row))
    return lambda row: read_columns(row)[0]


def _native_gatherer(columns: list[object]) -> Callable[[Rows], tuple[torch.Tensor, ...]]:
    current_tables, take_rows, from_numpy = _tables_of(columns), _native.take_rows, torch.from_numpy

    def gather(rows: Rows) -> tuple[torch.Tensor, ...]:
        try:
            return take_rows(current_tables(), rows, from_numpy)
        except (TypeError, ValueError):  # The rows are not plain ints, or are a strided array.
            return take_rows(current_tables(), as_rows(rows).copy(), from_numpy)

    return gather


def _tables_of(columns: list[object]) -> Callable[[], tuple[Array, ...]]:
    """Return a function that views the columns as arrays, anew whenever a tensor has moved."""
    tensors = [column for column in columns if isinstance(column, torch.Tensor)]
    data_ptr = torch.Tensor.data_ptr
    tables: tuple[Array, ...] = ()
    addresses = None

    def current_tables() -> tuple[Array, ...]:
        nonlocal tables, addresses
        # Spawning a worker moves a tensor to shared memory. An older view then sees freed memory.
        if (current := list(map(data_ptr, tensors))) != addresses:
            tables, addresses = tuple(np.asarray(table_of(each)) for each in columns), current
        return tables

    return current_tables


def indexer(column: object) -> Gather:
    """Return a function from rows to their batch, for a column that is not a plain array."""
    if isinstance(column, torch.Tensor):
        return lambda rows: _index_tensor(column, as_rows(rows))
    array = np.asarray(column)
    if array.dtype.kind not in "biufc":
        return lambda rows: array[as_rows(rows)].tolist()
    return lambda rows: as_tensor(array[as_rows(rows)])


def _index_tensor(column: torch.Tensor, rows: IntArray) -> torch.Tensor:
    return column[upload_rows(rows, len(column), column.device)]
