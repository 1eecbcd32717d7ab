"""The dataset: rows and columns over a set of files."""

import copy
import os
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchfedshard._core.arguments import plain_scalar
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._formats.mindrecord.decode import (
    Values,
    decode_blobs,
    decode_raw,
    import_msgpack,
    is_readable,
)
from torchfedshard._formats.mindrecord.file import Kind, RecordFile, RecordSpans
from torchfedshard._formats.mindrecord.header import Column, damaged
from torchfedshard._formats.mindrecord.sets import read_headers
from torchfedshard.data._batches import (
    BatchReader,
    Rows,
    as_rows,
    batch_reader,
    outside_error,
    reads_as,
)
from torchfedshard.data._mapped import allow_open_files
from torchfedshard.data._structure import is_text

_ROWS_AT_ONCE = 2**14


class MindRecordDataset:
    """A read-only, map-style dataset over MindRecord files of format 2.0 or 3.0.

    A sample is a dict of NumPy scalars and arrays, ``str`` and ``bytes``. The files are
    memory-mapped. Neither MindSpore nor the ``.db`` files are needed.

    Args:
        files: One path reads the whole set that the file belongs to. A list reads exactly those
            files, in that order.
        columns: The columns to read, in this order; by default all, sorted by name.

    Example:
        >>> dataset = MindRecordDataset("train.mindrecord", ["data"])  # doctest: +SKIP
        >>> dataset[0]["data"].shape  # doctest: +SKIP
        (499,)
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        columns: str | Iterable[str] | None = None,
    ) -> None:
        headers = read_headers(files)
        allow_open_files(len(headers))
        self._files = [RecordFile(header) for header in headers]
        self._first_rows = offsets_of(np.array([header.num_rows for header in headers]))
        self._schema = headers[0].columns
        self._num_fields = sum(column.field is not None for column in self._schema.values())
        self._packed = headers[0].version != "2.0"
        self._columns = self._look_up(self._schema if columns is None else columns, "columns")
        # Scanned now, so that damage shows at once and workers inherit the offsets.
        for kind in _by_kind(self._columns):
            if kind == "raw":
                import_msgpack()
            for file in self._files:
                file.records(kind)

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of a sample."""
        return tuple(column.name for column in self._columns)

    def column(self, name: str) -> Array:
        """Return one column of all rows, whether or not it is among :attr:`columns`.

        Strings, bytes, and arrays whose shapes differ come as an array of objects.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be the name of one column, not {reprlib.repr(name)}")
        columns = self._look_up(name, "name")
        parts = []
        for start in range(0, max(len(self), 1), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(self)), dtype=np.int64)
            parts.append(self._read(rows, columns)[name])
        shapes = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
        if len(shapes) == 1 and None not in shapes:
            return np.concatenate(parts)
        return np.fromiter((value for part in parts for value in part), object, len(self))

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not hasattr(index := plain_scalar(index), "__index__"):
            raise TypeError(f"index must be an integer, not {reprlib.repr(index)}")
        batch = self._read(self._checked_rows([index]), self._columns)
        return {name: values[0] for name, values in batch.items()}

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if type(self).__getitem__ is not MindRecordDataset.__getitem__:
            return [self[index] for index in indices]
        batch = self._read(self._checked_rows(indices), self._columns)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def __repr__(self) -> str:
        columns = ", ".join(
            f"{column.name}: {column.type}{'' if column.shape is None else list(column.shape)}"
            for column in self._columns
        )
        return f"MindRecordDataset({len(self):,} rows; {columns})"

    def _narrowed(self, names: Iterable[str]) -> "MindRecordDataset":
        """Return a dataset over the same maps that decodes only these columns."""
        narrowed = copy.copy(self)
        narrowed._columns = self._look_up(names, "columns")
        return narrowed

    def _look_up(self, names: Any, argument: str) -> list[Column]:
        if not isinstance(names, Iterable):
            raise TypeError(f"{argument} must be column names, not {reprlib.repr(names)}")
        names, path = [names] if isinstance(names, str) else list(names), self._files[0].header.path
        for name in names:
            if not isinstance(name, str) or name not in self._schema:
                raise ValueError(
                    f"{argument} has {name!r}, but the columns of {path} are {list(self._schema)}"
                )
            if not is_readable(column := self._schema[name]):
                raise ValueError(
                    f"the column {name!r} of {path} has the type {reprlib.repr(column.type)} and "
                    f"the shape {column.shape}, which cannot be read; leave it out of columns"
                )
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{argument} must name one or more columns, each once, not {names}")
        return [self._schema[name] for name in names]

    def _checked_rows(self, indices: Any) -> IntArray:
        rows, size = as_rows(indices), len(self)
        if len(rows) and not 0 <= rows.min() <= rows.max() < size:
            if rows.min() < -size or rows.max() >= size:
                raise outside_error(rows, size)
            rows = rows % size
        return rows

    def _read(self, rows: IntArray, columns: list[Column]) -> dict[str, Values]:
        decoded: dict[str, Values] = {}
        for kind, chosen in _by_kind(columns).items():
            records = self._records(rows, kind)
            try:
                if kind == "raw":
                    decoded |= decode_raw(records, chosen)
                else:
                    decoded |= decode_blobs(records, chosen, self._num_fields, packed=self._packed)
            except ValueError as error:
                if len(rows) > 1:  # Find the row, so that the error names the right file.
                    for row in rows:
                        self._read(np.array([row]), chosen)
                number = self._file_numbers(rows)[0] if len(rows) else 0
                raise damaged(self._files[number].header.path, error) from None
        return {column.name: decoded[column.name] for column in columns}

    def _file_numbers(self, rows: IntArray) -> list[int]:
        return list((self._first_rows.searchsorted(rows, "right") - 1).tolist())

    def _records(self, rows: IntArray, kind: Kind) -> RecordSpans:
        numbers = [0] if len(self._files) == 1 else self._file_numbers(rows)
        by_file = {number: self._files[number].records(kind) for number in set(numbers)}
        if len(by_file) == 1:
            buffer, extents = by_file[numbers[0]]
            return RecordSpans(buffer, extents.take(rows - self._first_rows[numbers[0]], 0))
        # The kernels read one buffer, so records of several files are first copied together.
        pieces = []
        for number, row in zip(numbers, (rows - self._first_rows[numbers]).tolist(), strict=True):
            buffer, extents = by_file[number]
            pieces.append(buffer[extents.item(row, 0) : extents.item(row, 1)])
        offsets = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        return RecordSpans(b"".join(pieces), np.stack([offsets[:-1], offsets[1:]], axis=1))


@batch_reader.register(MindRecordDataset)
def _mindrecord_reader(dataset: MindRecordDataset) -> BatchReader | None:
    def read(rows: Rows) -> dict[str, Values] | None:
        batch = dataset._read(dataset._checked_rows(rows), dataset._columns)
        is_stacked = all(isinstance(each, np.ndarray) or is_text(each) for each in batch.values())
        return batch if is_stacked else None

    return read if reads_as(dataset, MindRecordDataset) else None


def _by_kind(columns: list[Column]) -> dict[Kind, list[Column]]:
    groups: dict[Kind, list[Column]] = {}
    for column in columns:
        groups.setdefault("raw" if column.field is None else "blob", []).append(column)
    return groups
