"""Reads rows from an Arrow table that is in memory or mapped, without joining its chunks."""

import weakref
from bisect import bisect_left
from itertools import accumulate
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
        self._stored_chunks, self.kind = column.chunks, plain_type(column.type)
        self._type = column_type(self.kind, (), set())
        self.starts = offsets_of(np.array([len(chunk) for chunk in self._stored_chunks], np.int64))
        self._chunks: dict[int, Values | None] = {}
        self.is_text = column.type in (pa.string(), pa.large_string())
        self.is_numbers = isinstance(self._type, Numbers) and self._type.dtype != np.uint64
        self.is_extension = isinstance(column.type, pa.BaseExtensionType)
        self.row_bytes = column.nbytes // max(1, len(column))

    def is_regular_at(self, rows: IntArray) -> bool:
        return self.regular_chunks(_native.locate_rows(self.starts, rows)[0]) is not None

    def take_objects(self, rows: IntArray) -> list[object]:
        """Return the rows as ``to_pylist`` gives them."""
        numbers, owners, within = _native.locate_rows(self.starts, rows)
        chunks = [self._stored_chunks[number] for number in numbers]
        places = zip(owners.tolist(), within.tolist(), strict=True)
        return [chunks[owner][row].as_py() for owner, row in places]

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
                array = self._stored_chunks[number].cast(self.kind)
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


def take_rows(parts: list[tuple[ChunkedColumn, IntArray]], places: IntArray | None = None) -> Any:
    """Return rows of some columns of one type: as one array, or as a list of text.

    Args:
        parts: Each column with the rows to take from it.
        places: Where each of those rows, laid end to end, stands in the result.

    Returns:
        ``None`` if the rows' chunks have a null, or lists that differ in length.
    """
    columns = list(dict.fromkeys(column for column, _ in parts))  # Parts may share a table.
    if any(column.kind != columns[0].kind for column in columns):
        return None
    firsts = dict(
        zip(columns, accumulate((it.starts[-1] for it in columns), initial=0), strict=False)
    )
    starts = np.concatenate([[0], *(firsts[column] + column.starts[1:] for column in columns)])
    rows = np.concatenate([firsts[column] + own for column, own in parts])
    if places is not None:
        rows[places] = rows.copy()
    numbers, owners, within = _native.locate_rows(starts, rows)
    chunks: list[Values] = []
    first_chunk = 0
    for column in columns:
        last_chunk = first_chunk + len(column.starts) - 1
        own = numbers[bisect_left(numbers, first_chunk) : bisect_left(numbers, last_chunk)]
        if (regular := column.regular_chunks([number - first_chunk for number in own])) is None:
            return None
        chunks += regular
        first_chunk = last_chunk
    gather = gatherer(chunks)
    return None if gather is None else gather(owners, within)


def as_array_or_list(column: pa.ChunkedArray) -> Array | list[object]:
    """Return all rows: as an array if they are numbers of one shape, and else as Python values."""
    whole, numbers = ChunkedColumn(column), None
    if whole.is_numbers and len(column):
        numbers = take_rows([(whole, np.arange(len(column), dtype=np.int64))])
    values: Array | list[object] = column.to_pylist() if numbers is None else numbers
    return values
