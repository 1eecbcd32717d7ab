"""JSON files with an object for each row. A row is parsed when it is read."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import jiter
import numpy as np
import pyarrow as pa

from torchfedshard._core.arrays import Array
from torchfedshard._formats.files.columns import ColumnType, Numbers, Struct
from torchfedshard._formats.files.file import File, Read
from torchfedshard._formats.files.file_set import Sample
from torchfedshard._formats.files.json_layouts import layout_of
from torchfedshard._formats.files.json_types import Seen
from torchfedshard._formats.files.records import Decode, RecordFiles, RecordSummary, Scan
from torchfedshard._formats.files.values import AsTensor
from torchfedshard._formats.labels.columns import listed

_TYPED_BYTES = 256 << 10
"""The scan looks at the types of this many bytes of rows together."""
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_STRUCT_CODES = {"i": "q", "f": "d", "b": "?"}

_Convert = Callable[[Any], object]


class JsonFiles(RecordFiles):
    fields: ClassVar = [("line", pa.int64())]

    def records(self, scan: Scan) -> Iterator[tuple[int, int, int]]:
        layout, rows = layout_of(scan)
        seen, untyped, typed_until = Seen(), [], 0
        for start, text, line in rows:
            untyped.append(_parsed(text, scan.file, line))
            if start - typed_until > _TYPED_BYTES:
                seen.add(untyped, is_row=True)
                untyped, typed_until = [], start
            yield start, start + len(text), line
        seen.add(untyped, is_row=True)
        scan.header |= {"columns": list(seen.fields), "layout": layout, "types": seen.to_json()}

    def row_type_of(self, files: list[tuple[File, RecordSummary]], names: list[str]) -> Struct:
        _check_single_objects(files)
        chosen, rows = set(names), Seen()
        for file, summary in files:
            seen = Seen.from_json(summary.header["types"], file.name)
            for name, value in file.folder_columns.items():
                seen.fill(name, value, file.name)
            seen.fields = {name: each for name, each in seen.fields.items() if name in chosen}
            rows.merge(seen, is_row=True)
        return rows.struct_type(names, ())

    def decoder(self, file: File, batch: pa.RecordBatch) -> Decode:
        parse, to_sample = (
            self.parser(file, batch),
            _struct_converter(self.row_type, self.as_tensor),
        )
        return lambda read, row: to_sample(parse(read, row))

    def parser(self, file: File, batch: pa.RecordBatch) -> Decode:
        """Like ``decoder``, but a row has its own keys and its folders', and JSON's types."""
        starts, stops, lines = (batch[name].to_numpy().item for name in ("start", "stop", "line"))

        def parse(read: Read, row: int) -> Sample:
            values = _parsed(read(starts(row), stops(row)), file, lines(row))
            for name, value in file.folder_columns.items():
                values.setdefault(name, value)
            return values

        return parse


def _parsed(text: bytes, file: File, line: int) -> Sample:
    try:
        values = jiter.from_json(text, cache_mode="keys")
    except ValueError as error:
        values = _parsed_with_surrogates(text, error)
    if type(values) is dict:
        return values
    if not isinstance(values, ValueError):
        cause = f"it is a {type(values).__name__}"
    elif not text.lstrip().startswith(b"{"):
        cause = f"it starts with {text.strip()[:8]!r}"
    elif b"}\r{" in text:
        cause = "the file's lines end in a carriage return without a line feed"
    else:
        cause = str(values).replace("line 1 ", "")
    raise ValueError(
        f"line {line:,} of {file.name} is not one JSON object in UTF-8: {cause}; fix or remove it"
    )


def _parsed_with_surrogates(text: bytes, jiter_error: ValueError) -> object:
    """Return the value or the error. Only ``json`` reads the half emoji that it writes."""
    if not _SURROGATE.search(text):
        return jiter_error
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        return ValueError(error)


def _check_single_objects(files: list[tuple[File, RecordSummary]]) -> None:
    """Refuse a ``.json`` file that is one object, unless that object is plainly a row."""
    singles, other_names = [], set()
    for file, summary in files:
        if file.ending == "json" and summary.sizes == [1] and summary.header["layout"] != "array":
            singles.append((file, summary))
        else:
            other_names.update(summary.names)
    for file, summary in singles:
        if other_names:
            if own := [name for name in summary.names if name not in other_names]:
                raise ValueError(
                    f"{file.name} is one JSON object with keys that no other file's rows have, "
                    f"{listed(own)}; pass a glob that leaves it out, such as '*.{_usual(files)}', "
                    "or rename it to .jsonl if it is a sample"
                )
            continue
        fields = Seen.from_json(summary.header["types"], file.name).fields
        if nested := [name for name, seen in fields.items() if seen.kinds & {"list", "dict"}]:
            raise ValueError(
                f"{file.name} is one JSON object, so it would be one sample; if the samples are "
                f"inside it, under {listed(nested)}, write them to a file as a list of objects or "
                "one on each line, and if it is a sample, rename it to .jsonl"
            )


def _usual(files: list[tuple[File, RecordSummary]]) -> str:
    """Return the whole ending of the file with the most rows."""
    file, _ = max(files, key=lambda pair: sum(pair[1].sizes))
    return ".".join(file.place[0].split(".")[-2 if file.compression else -1 :])


def _converter(column: ColumnType, as_tensor: AsTensor) -> _Convert | None:
    """Return what gives a parsed value the column's type, or ``None`` if it has that already."""
    if isinstance(column, Struct):
        return _struct_converter(column, as_tensor)
    if not isinstance(column, Numbers):
        return None
    if column.ndim == 0:
        return float if column.dtype.kind == "f" else None
    as_array = partial(_vector if column.ndim == 1 else _nested_array, column)
    return lambda value: as_tensor(as_array(value))


def _struct_converter(column: Struct, as_tensor: AsTensor) -> Callable[[Sample], Sample]:
    names = list(column.fields)
    converters = [
        (name, convert)
        for name, field in column.fields.items()
        if (convert := _converter(field, as_tensor))
    ]

    def to_struct(parsed: Sample) -> Sample:
        values = {name: parsed.get(name) for name in names}
        for name, convert in converters:
            if (value := values[name]) is not None:
                values[name] = convert(value)
        return values

    return to_struct


def _vector(column: Numbers, items: list[Any]) -> Array:
    numbers = np.empty(len(items), column.dtype)
    try:  # It takes under half of NumPy's time.
        struct.pack_into(f"{len(items)}{_STRUCT_CODES[column.dtype.kind]}", numbers.data, 0, *items)
    except struct.error:
        numbers[:] = items  # A null among floats becomes NaN.
    return numbers


def _nested_array(column: Numbers, items: list[Any]) -> Array:
    numbers = np.array(items, column.dtype)
    return numbers.reshape(numbers.shape + (0,) * (column.ndim - numbers.ndim))
