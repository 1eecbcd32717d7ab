"""Reads the rows of an Arrow column: one at a time for samples, or many together for a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.lazy import lazy_property
from torchfedshard._formats.files.columns import ColumnType, Numbers, PerSample, Struct

AsTensor = Callable[[Any], Any]
Getter = Callable[[int], Any]
Gather = Callable[[IntArray, IntArray], Any]
"""From each sample's block and row to a tensor, a ``PerSample`` or a dict of those."""
Entries = tuple[IntArray, Array, IntArray | None]
"""Offsets, bytes, and which entry each row has if that is not its own. -1 stands for a null."""


class Values:
    """One column of one block.

    Args:
        array: The column. Its lists, text and bytes have 64-bit offsets.
        column: Its type in the whole dataset.
        as_tensor: Gets each array of numbers that a sample or a batch is to hold.
    """

    def __init__(self, array: pa.Array, column: ColumnType, as_tensor: AsTensor) -> None:
        self.array, self.column, self.as_tensor = array, column, as_tensor
        self._fields: dict[str, Values] = {}

    def field(self, name: str) -> "Values":
        """Return a column within a struct that has no null."""
        if name not in self._fields:
            self._fields[name] = self._new_field(name)
        return self._fields[name]

    @lazy_property
    def tables(self) -> dict[str, Array | None]:
        """The ``table`` of each column within a struct.

        Keeping a ``Values`` for each of thousands of columns would busy Python's garbage collector.
        """
        assert isinstance(self.column, Struct)
        return {name: self._new_field(name).table for name in self.column.fields}

    @lazy_property
    def table(self) -> Array | None:
        """All rows as one array, if they are numbers of one shape. A null float is NaN."""
        return _table_of(self.array) if _is_stacked(self.column) else None

    @lazy_property
    def texts(self) -> Entries | None:
        """The buffers of a column of text or bytes."""
        entries, codes = self.array, None
        if types.is_dictionary(entries.type):
            entries, codes = entries.dictionary, entries.indices.cast(pa.int64()).fill_null(-1)
            codes = codes.to_numpy()
        elif entries.null_count:
            codes = np.where(_is_valid(entries), np.arange(len(entries)), -1)
        if entries.type not in (pa.large_string(), pa.large_binary()):
            return None
        _, offsets, data = entries.buffers()
        first_byte, num_offsets = 8 * entries.offset, len(entries) + 1
        return (
            np.frombuffer(offsets or bytes(8), np.int64, num_offsets, first_byte),
            np.frombuffer(data or b"", np.uint8),
            codes,
        )

    @lazy_property
    def lists(self) -> Entries | None:
        """The buffers of a column in which each row is a flat list of numbers."""
        array, column = self.array, self.column
        if not isinstance(column, Numbers) or column.ndim != 1 or column.optional:
            return None
        if not types.is_large_list(array.type):
            return None
        offsets, items = array.offsets.to_numpy(), array.flatten().to_numpy(zero_copy_only=False)
        return (offsets - offsets[0]) * items.itemsize, items.view(np.uint8), None

    @lazy_property
    def is_bytes(self) -> bool:
        kind = self.array.type
        return bool(types.is_large_binary(kind.value_type if types.is_dictionary(kind) else kind))

    @lazy_property
    def get(self) -> Getter:
        """A function from a row to a copy of its value. The other rows never affect that."""
        array, column = self.array, self.column
        if self.texts is not None:
            return _text_getter(self.texts, self.is_bytes)
        if not isinstance(column, Numbers | Struct):
            return lambda row: array[row].as_py()
        if array.null_count:
            is_valid = _is_valid(array)
            valid = Values(array.drop_null(), column, self.as_tensor).get
            places = is_valid.cumsum() - 1
            return lambda row: valid(places[row]) if is_valid[row] else None
        if isinstance(column, Struct):
            getters = [(name, self.field(name).get) for name in column.fields]
            return lambda row: {name: get(row) for name, get in getters}
        as_tensor = self.as_tensor
        if (table := _table_of(array)) is None:
            return _ragged_getter(array, as_tensor)
        if column.ndim > 0:
            return lambda row: as_tensor(table[row].copy())
        return table.item if column.optional else table.__getitem__

    def _new_field(self, name: str) -> "Values":
        assert isinstance(self.column, Struct)
        return Values(self.array.field(name), self.column.fields[name], self.as_tensor)


def gatherer(parts: Sequence[Values]) -> Gather | None:
    """Return a function that reads a batch's column from the same column of several blocks.

    There is none if a block has lists of numbers that differ in length.
    """
    column, as_tensor = parts[0].column, parts[0].as_tensor
    if isinstance(column, Struct) and not column.optional:
        fields = []
        for name, inner in column.fields.items():
            if _is_stacked(inner):
                gather = _table_gatherer([part.tables[name] for part in parts], as_tensor)
            else:
                gather = gatherer([part.field(name) for part in parts])
            if gather is None:
                return None
            fields.append((name, gather))
        return lambda owners, rows: {name: gather(owners, rows) for name, gather in fields}
    if _is_stacked(column):
        return _table_gatherer([part.table for part in parts], as_tensor)
    values_of = sample_gatherer(parts)
    return lambda owners, rows: PerSample(values_of(owners, rows))


def sample_gatherer(parts: Sequence[Values]) -> Callable[[IntArray, IntArray], list[Any]]:
    """Like ``gatherer``, but the function returns what ``get`` gives for each sample."""
    column = parts[0].column
    if isinstance(column, Struct) and not column.optional:
        fields = [
            (name, sample_gatherer([part.field(name) for part in parts])) for name in column.fields
        ]

        def dicts(owners: IntArray, rows: IntArray) -> list[Any]:
            samples: list[dict[str, Any]] = [{} for _ in range(len(rows))]
            for name, values_of in fields:
                for sample, value in zip(samples, values_of(owners, rows), strict=True):
                    sample[name] = value
            return samples

        return dicts
    if texts := tuple(part.texts for part in parts if part.texts is not None):
        is_bytes = parts[0].is_bytes
        return lambda owners, rows: _native.take_texts(texts, owners, rows, is_bytes)
    if lists := tuple(part.lists for part in parts if part.lists is not None):
        assert isinstance(column, Numbers)
        dtype, as_tensor = column.dtype, parts[0].as_tensor
        return lambda owners, rows: list(
            map(as_tensor, _native.take_lists(lists, owners, rows, dtype))
        )
    getters = [part.get for part in parts]
    return lambda owners, rows: [
        getters[owner](row) for owner, row in zip(owners.tolist(), rows.tolist(), strict=True)
    ]


def _is_stacked(column: ColumnType) -> bool:
    return isinstance(column, Numbers) and not column.optional


def _table_gatherer(found: list[Array | None], as_tensor: AsTensor) -> Gather | None:
    tables = tuple(table for table in found if table is not None)
    if len(tables) < len(found) or len({table.shape[1:] for table in tables}) > 1:
        return None
    return lambda owners, rows: as_tensor(_native.take_from_tables(tables, owners, rows))


def _is_valid(array: pa.Array) -> Array:
    is_valid: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return is_valid


def _table_of(array: pa.Array) -> Array | None:
    """Return numbers, or nested lists of them, as one array if the rows have one shape."""
    kind, shape = array.type, [len(array)]
    if types.is_primitive(kind):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if isinstance(kind, pa.FixedShapeTensorType):
        stored = array.storage.flatten().to_numpy(zero_copy_only=False)
        axes = [0, *(1 + axis for axis in kind.permutation or range(len(kind.shape)))]
        return np.ascontiguousarray(stored.reshape(shape + kind.shape).transpose(axes))
    while types.is_large_list(array.type):
        lengths = np.diff(array.offsets.to_numpy()) if len(array) else np.zeros(1, np.int64)
        if (lengths != lengths[0]).any():
            return None
        shape.append(lengths[0])
        array = array.flatten()
    numbers: Array = array.to_numpy(zero_copy_only=False).reshape(shape)
    return numbers


def _ragged_getter(array: pa.Array, as_tensor: AsTensor) -> Getter:
    """For lists of numbers that have another shape in each row."""
    levels = []
    while types.is_large_list(array.type):
        offsets = array.offsets.to_numpy()
        levels.append((offsets - offsets[0]).data)
        array = array.flatten()
    items = array.to_numpy(zero_copy_only=False)

    def get(row: int) -> Any:
        start, stop, shape = row, row + 1, []
        for level in levels:
            num_lists, start, stop = stop - start, level[start], level[stop]
            shape.append((stop - start) // max(1, num_lists))
        return as_tensor(items[start:stop].reshape(shape).copy())

    return get


def _text_getter(texts: Entries, is_bytes: bool) -> Getter:
    """Arrow's own scalars take five times as long."""
    offsets, data, codes = texts[0].data, texts[1].data, texts[2]

    def get(entry: int) -> str | bytes:
        piece = data[offsets[entry] : offsets[entry + 1]]
        return bytes(piece) if is_bytes else str(piece, "utf-8")

    if codes is None:
        return get
    return lambda row: None if (entry := codes.item(row)) < 0 else get(entry)
