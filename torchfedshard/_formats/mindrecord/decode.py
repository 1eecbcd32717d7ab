"""From records to columns. Each function raises a ``ValueError`` that says what is damaged."""

import math
import reprlib
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._core.extras import import_extra
from torchfedshard._formats.mindrecord.file import RecordSpans
from torchfedshard._formats.mindrecord.header import Column

Values = Array | list[Any]
"""One column of some rows: an array, or a list of strings, bytes or arrays of different shapes."""

_NUMBERS = {name: np.dtype(name) for name in ("int32", "int64", "float32", "float64")}
_UNPACKING_ERRORS = (ValueError, LookupError, TypeError, OverflowError)
_NOT_A_MAP = "a record is not a MessagePack map of the columns"


def is_readable(column: Column) -> bool:
    if column.type in _NUMBERS:
        return (column.shape is None) == (column.field is None)
    stored_as = "string" if column.field is None else "bytes"
    return column.type == stored_as and column.shape is None


def import_msgpack() -> ModuleType:
    return import_extra("msgpack", extra="mindrecord", purpose="Reading MindRecord's scalars")


def raw_columns(records: RecordSpans, columns: list[Column]) -> dict[str, Values]:
    unpack, buffer = import_msgpack().unpackb, records.buffer
    try:
        # A record has no arrays, and msgpack would allocate whatever length one claimed.
        rows = [
            unpack(buffer[start:stop], max_array_len=0) for start, stop in records.spans.tolist()
        ]
        lists = [[row[column.name] for row in rows] for column in columns]
    except _UNPACKING_ERRORS:
        raise ValueError(_NOT_A_MAP) from None
    return {
        column.name: _scalars(values, column) for column, values in zip(columns, lists, strict=True)
    }


def raw_row(record: memoryview | bytes, columns: list[Column]) -> dict[str, object]:
    """Return the values of one record, as ``raw_columns`` would."""
    try:
        row = import_msgpack().unpackb(record, max_array_len=0)
        values = [row[column.name] for column in columns]
    except _UNPACKING_ERRORS:
        raise ValueError(_NOT_A_MAP) from None
    return {column.name: _scalar(values[place], column) for place, column in enumerate(columns)}


def blob_columns(
    records: RecordSpans, columns: list[Column], num_fields: int, packed: bool
) -> dict[str, Values]:
    buffer, data = records.buffer, np.frombuffer(records.buffer, np.uint8)
    if num_fields == 1:
        fields = records.spans[None]
    else:
        fields = _native.find_fields(data, records.spans, num_fields)
    decoded: dict[str, Values] = {}
    for column in columns:
        spans = fields[column.field]
        if column.type == "bytes":
            decoded[column.name] = [bytes(buffer[start:stop]) for start, stop in spans.tolist()]
            continue
        dtype = _NUMBERS[column.type]
        if packed and dtype.kind == "i":
            numbers, counts = _native.read_packed(data, spans, dtype.itemsize)
        else:
            stored, counts = _native.read_plain(data, spans, dtype.itemsize)
            numbers = stored.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
        decoded[column.name] = _shaped(numbers, counts, column)
    return decoded


def _scalar(value: object, column: Column) -> object:
    # Most are labels, which need no array to be checked and converted.
    if type(value) is int and column.type in ("int32", "int64") and abs(value) < 2**31:
        return _NUMBERS[column.type].type(value)
    return _scalars([value], column)[0]


def _scalars(values: list[Any], column: Column) -> Values:
    types = set(map(type, values))
    if column.type == "string":
        if types <= {str}:
            return values
    elif column.type.startswith("float"):
        if types <= {float, int}:
            with np.errstate(over="ignore"):
                return np.array(values, column.type)
    elif types <= {int}:
        limit = 2 ** (8 * _NUMBERS[column.type].itemsize - 1)
        if -limit <= min(values, default=0) and max(values, default=0) < limit:
            return np.array(values, column.type)
    raise ValueError(f"{column.name!r} is not all {column.type} in {reprlib.repr(values)}")


def _shaped(numbers: Array, counts: IntArray, column: Column) -> Values:
    if len(counts) == 0:
        return numbers.reshape(0, *(max(size, 0) for size in column.shape or ()))
    if len(set(sizes := counts.tolist())) == 1:
        return numbers.reshape(len(counts), *_shape_of(sizes[0], column))
    return [
        numbers[start:stop].reshape(_shape_of(stop - start, column))
        for start, stop in pairwise(offsets_of(counts).tolist())
    ]


def _shape_of(count: int, column: Column) -> list[int]:
    declared = column.shape or ()
    fixed = abs(math.prod(declared))
    shape = [count // max(fixed, 1) if size == -1 else size for size in declared]
    if math.prod(shape) != count:
        raise ValueError(f"{column.name!r} has {count} numbers for the shape {list(declared)}")
    return shape
