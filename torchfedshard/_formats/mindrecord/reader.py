"""Reads chosen rows and columns from the files of a dataset."""

import reprlib
from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._formats.mindrecord import decode
from torchfedshard._formats.mindrecord.file import RecordFile, RecordKind, RecordSpans
from torchfedshard._formats.mindrecord.header import Column, damage_error
from torchfedshard._formats.mindrecord.sets import read_headers

_CHUNK_ROWS = 2**14


class MindRecordReader:
    def __init__(self, files: object) -> None:
        headers = read_headers(files)
        self._files = [RecordFile(header) for header in headers]
        self._first_rows = offsets_of(np.array([header.num_rows for header in headers]))
        self._first_row_list: list[int] = self._first_rows.tolist()
        self.num_rows, self.schema = int(self._first_rows[-1]), headers[0].columns
        self._num_fields = sum(column.field is not None for column in self.schema.values())
        self._packed = headers[0].version != "2.0"

    def find_columns(self, names: object, argument: str) -> list[Column]:
        """Return the columns with these names. An error blames ``argument``."""
        if not isinstance(names, Iterable):
            raise TypeError(f"{argument} must be column names, not {reprlib.repr(names)}")
        names, path = [names] if isinstance(names, str) else list(names), self._files[0].header.path
        for name in names:
            if not isinstance(name, str) or name not in self.schema:
                raise ValueError(
                    f"{argument} has {name!r}, but the columns of {path} are {list(self.schema)}"
                )
            if not decode.is_readable(column := self.schema[name]):
                raise ValueError(
                    f"the column {name!r} of {path} has the type {reprlib.repr(column.type)} and "
                    f"the shape {column.shape}, which cannot be read; leave it out of columns"
                )
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{argument} must name one or more columns, each once, not {names}")
        return [self.schema[name] for name in names]

    def scan(self, columns: list[Column]) -> None:
        """Find the records now, so that damage shows at once and workers inherit the offsets."""
        for kind in _by_kind(columns):
            if kind == "raw":
                decode.import_msgpack()
            for file in self._files:
                file.records(kind)

    def read_column(self, name: str) -> Array:
        """Return one column of all rows, as objects unless they are numbers of one shape."""
        columns, size = self.find_columns(name, "name"), self.num_rows
        chunks = np.split(np.arange(size, dtype=np.int64), range(_CHUNK_ROWS, size, _CHUNK_ROWS))
        parts = [self.read(rows, columns)[name] for rows in chunks]
        shapes = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
        if len(shapes) == 1 and None not in shapes:
            return np.concatenate(parts)
        return np.fromiter((value for part in parts for value in part), object, size)

    def read(self, rows: IntArray, columns: list[Column]) -> dict[str, decode.Values]:
        decoded: dict[str, decode.Values] = {}
        for kind, chosen in _by_kind(columns).items():
            records = self._records(rows, kind)
            try:
                if kind == "raw":
                    decoded |= decode.raw_columns(records, chosen)
                else:
                    decoded |= decode.blob_columns(records, chosen, self._num_fields, self._packed)
            except ValueError as error:
                for row in rows.tolist():  # Find the row, so that the error names the right file.
                    self.read_row(row, chosen)
                raise damage_error(self._files[0].header.path, error) from None
        return {column.name: decoded[column.name] for column in columns}

    def read_row(self, row: int, columns: list[Column]) -> dict[str, object]:
        """Return one sample. A stock loader asks for each, so this avoids arrays of indices."""
        number = bisect_right(self._first_row_list, row) - 1
        file, place = self._files[number], row - self._first_row_list[number]
        sample: dict[str, object] = {column.name: None for column in columns}
        for kind, chosen in _by_kind(columns).items():
            buffer, spans = file.records(kind)
            try:
                if kind == "raw":
                    record = buffer[spans.item(place, 0) : spans.item(place, 1)]
                    sample |= decode.raw_row(record, chosen)
                else:
                    one = RecordSpans(buffer, spans[place : place + 1])
                    blobs = decode.blob_columns(one, chosen, self._num_fields, self._packed)
                    for name, values in blobs.items():
                        sample[name] = values[0]
            except ValueError as error:
                raise damage_error(file.header.path, error) from None
        return sample

    def _file_numbers(self, rows: IntArray) -> list[int]:
        return list((self._first_rows.searchsorted(rows, "right") - 1).tolist())

    def _records(self, rows: IntArray, kind: RecordKind) -> RecordSpans:
        numbers = [0] if len(self._files) == 1 else self._file_numbers(rows)
        by_file = {number: self._files[number].records(kind) for number in set(numbers)}
        if len(by_file) == 1:
            buffer, spans = by_file[numbers[0]]
            return RecordSpans(buffer, spans.take(rows - self._first_rows[numbers[0]], 0))
        # The kernels read one buffer, so records of several files are first copied together.
        pieces = []
        for number, row in zip(numbers, (rows - self._first_rows[numbers]).tolist(), strict=True):
            buffer, spans = by_file[number]
            pieces.append(buffer[spans.item(row, 0) : spans.item(row, 1)])
        offsets = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        return RecordSpans(b"".join(pieces), np.stack([offsets[:-1], offsets[1:]], axis=1))


def _by_kind(columns: list[Column]) -> dict[RecordKind, list[Column]]:
    groups: dict[RecordKind, list[Column]] = {}
    for column in columns:
        groups.setdefault("raw" if column.field is None else "blob", []).append(column)
    return groups
