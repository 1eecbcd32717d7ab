"""Values as samples hold them: lists of numbers are arrays, so that they collate to tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from torchfedshard._core.arrays import Array

Getter = Callable[[int], Any]


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return one type for all the ways in which writers store the same values."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if types.is_binary(kind) or types.is_binary_view(kind) else kind


def table_of(array: pa.Array) -> Array | None:
    """Return a column of a plain type as one array, if its rows are numbers of one shape."""
    kind = array.type
    if array.null_count:
        return None
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        numbers: Array = array.to_numpy(zero_copy_only=False)
        return numbers
    if not types.is_large_list(kind) or len(array) == 0:
        return None
    lengths = np.diff(array.offsets.to_numpy())
    if (lengths != lengths[0]).any() or (items := table_of(array.flatten())) is None:
        return None
    return items.reshape(len(array), lengths[0], *items.shape[1:])


def is_text(array: pa.Array) -> bool:
    return array.type in (pa.large_string(), pa.large_binary()) and not array.null_count


def getter_of(array: pa.Array) -> Getter:
    """Return a function from a row to a copy of its value. The other rows never affect that."""
    if array.null_count:
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        valid, places = getter_of(array.drop_null()), is_valid.cumsum() - 1
        return lambda row: valid(places[row]) if is_valid[row] else None
    if (table := table_of(array)) is not None:
        return row_getter(table)
    if is_text(array) and len(array):
        return _text_getter(array)
    if types.is_struct(array.type):
        fields = [(field.name, getter_of(array.field(at))) for at, field in enumerate(array.type)]
        return lambda row: {name: get(row) for name, get in fields}
    if not types.is_large_list(array.type) or len(array) == 0:
        return lambda row: array[row].as_py()
    offsets = (array.offsets.to_numpy() - array.offsets[0].as_py()).data
    if (items := table_of(array.flatten())) is not None:
        return lambda row: items[offsets[row] : offsets[row + 1]].copy()
    item = getter_of(array.flatten())
    return lambda row: stacked([item(at) for at in range(offsets[row], offsets[row + 1])])


def row_getter(table: Array) -> Getter:
    return table.__getitem__ if table.ndim == 1 else lambda row: table[row].copy()


def _text_getter(array: pa.Array) -> Getter:
    """Arrow's own scalars take five times as long."""
    _, all_offsets, buffer = array.buffers()
    offsets = np.frombuffer(all_offsets, np.int64, len(array) + 1, 8 * array.offset).data
    data = memoryview(buffer or b"")
    if types.is_large_binary(array.type):
        return lambda row: bytes(data[offsets[row] : offsets[row + 1]])
    return lambda row: str(data[offsets[row] : offsets[row + 1]], "utf-8")


def stacked(items: list[Any]) -> Any:
    """Return a list as one array, if its items are arrays of one shape."""
    shapes = {getattr(item, "shape", None) for item in items}
    return np.array(items) if len(shapes) == 1 and None not in shapes else items
