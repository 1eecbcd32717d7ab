"""Reads rows from an Arrow table that is in memory or mapped, without joining its chunks."""

import weakref
from typing import Any

import numpy as np
import pyarrow as pa

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._formats.files.arrow_types import column_type, notes_on, plain_type
from torchfedshard._formats.files.columns import Numbers
from torchfedshard._formats.files.values import Values, gatherer, sample_gatherer

_known: dict[int, dict[str, "ChunkedColumn"]] = {}
"""The columns of each living table, by its id. The clients of one dataset share its table."""


class ChunkedColumn:
    """One column of a table. Each chunk is prepared when it is first read."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._column, self.kind = column, plain_type(column.type)
        self._type = column_type(self.kind, (), set())
        self.starts = offsets_of(np.array([len(chunk) for chunk in column.chunks], np.int64))
        self._chunks: dict[int, Values | None] = {}
        self.is_text = column.type in (pa.string(), pa.large_string())
        self.is_numbers = isinstance(self._type, Numbers) and self._type.dtype != np.uint64
        self.row_bytes = column.nbytes // max(1, len(column))

    def is_regular_at(self, rows: IntArray) -> bool:
        return self.regular_chunks(_native.locate_rows(self.starts, rows)[0]) is not None

    def take_each(self, rows: IntArray) -> list[Array] | None:
        """Return an array for each row of a column of lists of numbers, if it has no null."""
        numbers, owners, within = _native.locate_rows(self.starts, rows)
        is_flat = isinstance(self._type, Numbers) and self._type.ndim == 1
        if not is_flat or (chunks := self.regular_chunks(numbers)) is None:
            return None
        return sample_gatherer(chunks)(owners, within)

    def regular_chunks(self, numbers: list[int]) -> list[Values] | None:
        """Return these chunks, or ``None`` if one of them has a null or an irregular list."""
        for number in numbers:
            if number not in self._chunks:
                array = self._column.chunk(number).cast(self.kind)
                is_regular = not any(notes_on(array, ()))
                self._chunks[number] = Values(array, self._type, np.asarray) if is_regular else None
        found = [chunk for number in numbers if (chunk := self._chunks[number]) is not None]
        return found if len(found) == len(numbers) else None


def chunked_column(table: pa.Table, name: str) -> ChunkedColumn:
    if id(table) not in _known:
        _known[id(table)] = {}
        weakref.finalize(table, _known.pop, id(table), None)
    columns = _known[id(table)]
    if name not in columns:
        columns[name] = ChunkedColumn(table.column(name))
    return columns[name]


def take_rows(parts: list[tuple[ChunkedColumn, IntArray]], order: IntArray | None = None) -> Any:
    """Return rows of some columns of one type: as one array, or as a list of text.

    Args:
        parts: Each column with the rows to take from it.
        order: Which of those rows, laid end to end, comes first, second and so on.

    Returns:
        ``None`` if the rows' chunks have a null, or lists that differ in length.
    """
    chunks: list[Values] = []
    all_owners, all_rows = [], []
    for column, rows in parts:
        numbers, owners, within = _native.locate_rows(column.starts, rows)
        if (regular := column.regular_chunks(numbers)) is None or column.kind != parts[0][0].kind:
            return None
        all_owners.append(owners + len(chunks))
        all_rows.append(within)
        chunks += regular
    if (gather := gatherer(chunks)) is None:
        return None
    if order is None:
        return gather(np.concatenate(all_owners), np.concatenate(all_rows))
    return gather(np.concatenate(all_owners)[order], np.concatenate(all_rows)[order])


def as_array_or_list(column: pa.ChunkedArray) -> Array | list[object]:
    """Return all rows: as an array if they are numbers of one shape, and else as Python values."""
    whole, numbers = ChunkedColumn(column), None
    if whole.is_numbers and len(column):
        numbers = take_rows([(whole, np.arange(len(column), dtype=np.int64))])
    values: Array | list[object] = column.to_pylist() if numbers is None else numbers
    return values
