"""JSON Lines. Each line is parsed by itself, so rows may differ and none affects another."""

import codecs
import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import jiter
import numpy as np
import pyarrow as pa

from torchfedshard._formats.files.limits import MAX_LINE_BYTES, check_size
from torchfedshard._formats.files.records import Decode, RecordSource, Scan
from torchfedshard._formats.files.storage import File, Read
from torchfedshard._formats.files.values import stacked

_CODES = {int: "q", float: "d"}
_NUMBERS = (({int}, np.int64), ({int, float}, np.float64), ({bool}, np.bool_))


class JsonLinesSource(RecordSource):
    fields: ClassVar = [("line", pa.int64())]

    def records(self, scan: Scan) -> Iterator[tuple[int, int, int]]:
        read_line = partial(io.BufferedReader(scan, 1 << 20).readline, MAX_LINE_BYTES + 1)
        stop = 0
        for number, line in enumerate(iter(read_line, b""), 1):
            if len(line) > MAX_LINE_BYTES:
                what = f"line {number:,} of {scan.file.name}"
                check_size(len(line), MAX_LINE_BYTES, what, "write one sample on each line")
            stop += len(line)
            # Files that were joined have a byte-order mark in the middle.
            if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                scan.columns.update(_parsed(line, scan.file, number))
                yield stop - len(line), stop, number

    def decoder(self, file: File, batch: pa.RecordBatch) -> Decode:
        starts, stops, lines = (batch[name].to_numpy().item for name in ("start", "stop", "line"))

        def decode(read: Read, row: int) -> dict[str, Any]:
            values = _parsed(read(starts(row), stops(row)), file, lines(row))
            for name, value in file.folder_columns.items():
                values.setdefault(name, value)
            return {name: _with_arrays(values.get(name)) for name in self.chosen or values}

        return decode


def _parsed(line: bytes, file: File, number: int) -> dict[str, Any]:
    try:
        values = jiter.from_json(line, cache_mode="keys")
        if type(values) is dict:
            return values
        cause = f"it is a {type(values).__name__}"
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
    raise ValueError(
        f"line {number:,} of {file.name} is not one JSON object in UTF-8: {cause}; fix or remove it"
    )


def _with_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {name: _with_arrays(item) for name, item in value.items()}
    if type(value) is not list:
        return value
    if value and (code := _CODES.get(type(value[0]))):
        with suppress(struct.error):  # It checks and converts in under half of NumPy's time.
            numbers = np.empty(len(value), np.int64 if code == "q" else np.float64)
            struct.pack_into(f"{len(value)}{code}", numbers.data, 0, *value)
            return numbers
    types = set(map(type, value))
    for allowed, dtype in _NUMBERS:
        if types <= allowed:
            with suppress(OverflowError):
                return np.fromiter(value, dtype, len(value))
            return value
    return stacked([_with_arrays(item) for item in value])
