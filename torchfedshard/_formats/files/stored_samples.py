"""Rows in the form that release 0.1.0 gave them, since silo stores keep a checksum of such rows.

Every list of numbers was a NumPy array, and a JSON or tar row had only the keys that it stored.
Stored checksums depend on each detail here, so nothing in this module may change.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from torchfedshard._core.arrays import Array
from torchfedshard._formats.files.arrow_types import is_number, plain_type
from torchfedshard._formats.files.file_set import Block, FileSet, Sample
from torchfedshard._formats.files.json_rows import JsonFiles
from torchfedshard._formats.files.tar import TarFiles

_NUMBERS = (({int}, np.int64), ({int, float}, np.float64), ({bool}, np.bool_))


def open_as_in_0_1(source: FileSet[Any], block: int, batch: pa.RecordBatch) -> Block:
    """Do what ``source.open`` did in that release."""
    if isinstance(source, TarFiles):
        return _tar_block(source, block, batch)
    # Only the folders below the one that the user named added columns.
    file, _ = source.locate(block)
    added = file.folder_columns.keys() - file.place[1].keys() - set(source.summarise(file).names)
    if isinstance(source, JsonFiles):
        parsed = source.open_with(source.parser, block, batch).samples

        def json_row(values: Sample) -> Sample:
            names = source.chosen or [name for name in values if name not in added]
            return {name: _json_value(values.get(name)) for name in names}

        return Block(lambda rows: list(map(json_row, parsed(rows))))
    getters = {name: _getter(batch[name]) for name in source.row_type.fields if name not in added}
    return Block(lambda rows: [{name: get(row) for name, get in getters.items()} for row in rows])


def _tar_block(source: TarFiles, block: int, batch: pa.RecordBatch) -> Block:
    opened = source.open(block, batch)
    if source.chosen:
        return opened
    names = source.index_of(source.locate(block)[0]).header["columns"]

    def with_own_members(sample: Sample, row: int) -> Sample:
        numbers = [0, *(number for number, _, _ in batch["members"][row].as_py())]
        return {names[number]: sample[names[number]] for number in numbers}

    return Block(lambda rows: list(map(with_own_members, opened.samples(rows), rows)))


def _json_value(value: Any) -> Any:
    if type(value) is dict:
        return {name: _json_value(item) for name, item in value.items()}
    if type(value) is not list:
        return value
    if value and type(value[0]) in (int, float):
        code, dtype = ("q", np.int64) if type(value[0]) is int else ("d", np.float64)
        with suppress(struct.error):
            return np.frombuffer(struct.pack(f"{len(value)}{code}", *value), dtype).copy()
    for allowed, number_type in _NUMBERS:
        if set(map(type, value)) <= allowed:
            with suppress(OverflowError):
                return np.array(value, number_type)
            return value
    return _stacked([_json_value(item) for item in value])


def _getter(array: pa.Array) -> Callable[[int], Any]:
    if isinstance(array, pa.ExtensionArray):
        return _getter(array.storage.cast(plain_type(array.storage.type)))
    if array.null_count:
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        valid, places = _getter(array.drop_null()), is_valid.cumsum() - 1
        return lambda row: valid(places[row]) if is_valid[row] else None
    if (table := _table(array)) is not None:
        return lambda row: table[row].copy()
    if types.is_struct(array.type):
        fields = dict(zip(array.type.names, map(_getter, array.flatten()), strict=True))
        return lambda row: {name: get(row) for name, get in fields.items()}
    if not types.is_large_list(array.type) or len(array) == 0:
        return lambda row: array[row].as_py()
    offsets = array.offsets.to_numpy() - array.offsets[0].as_py()
    if (items := _table(array.flatten())) is not None:
        return lambda row: items[offsets[row] : offsets[row + 1]].copy()
    item = _getter(array.flatten())
    return lambda row: _stacked([item(at) for at in range(offsets[row], offsets[row + 1])])


def _table(array: pa.Array) -> Array | None:
    if array.null_count:
        return None
    if is_number(array.type):
        numbers: Array = array.to_numpy(zero_copy_only=False)
        return numbers
    if not types.is_large_list(array.type) or len(array) == 0:
        return None
    lengths = np.diff(array.offsets.to_numpy())
    if (lengths != lengths[0]).any() or (items := _table(array.flatten())) is None:
        return None
    return items.reshape(len(array), lengths[0], *items.shape[1:])


def _stacked(items: list[Any]) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    return np.array(items) if len(shapes) == 1 and None not in shapes else items
