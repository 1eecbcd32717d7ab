"""Reads a Hugging Face ``Dataset`` from its Arrow table, with the results of its own format.

``datasets`` is optional. This module never imports it, and acts only if the user has.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.lazy import lazy_property
from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.datasets._arrays.collation import as_collated
from torchfedshard.datasets._arrays.indices import Rows, as_rows, rows_within
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.readers import LeafRows, Reader, reading_class, reads_if

if TYPE_CHECKING:
    from torchfedshard._formats.files.arrow_table import ChunkedColumn


class _Column(NamedTuple):
    stored: "ChunkedColumn"
    dtype: np.dtype[Any] | None
    """The dtype that the dataset's format gives the column's numbers, or ``None`` for text."""


def is_hugging_face(dataset: object) -> bool:
    """Whether ``dataset`` is a ``datasets.Dataset`` that reads its samples as that class does."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return kind is not None and reading_class(dataset) is kind


@reads_if(is_hugging_face)
class HuggingFaceReader(Reader):
    """Covers numbers, lists of numbers and text without nulls, in torch's and NumPy's formats.

    The samples of Python's format are gathered here too, and decoded by the dataset's features.
    Anything else is read by one call of the dataset's own ``__getitems__`` for each batch.
    """

    dataset: Any

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._format: str | None = dataset.format["type"]

    def samples(self, rows: Rows) -> list[object]:
        if self._format is None and len(rows) and self._stored and self._has_no_extensions:
            stored_rows = self._stored_rows(rows)
            batch = {name: it.take_objects(stored_rows) for name, it in self._stored.items()}
            return _samples_of(self._features.decode_batch(batch))
        if self._columns is None or len(rows) == 0:
            return super().samples(rows)
        from torchfedshard._formats.files.arrow_table import take_rows

        stored_rows, columns = self._stored_rows(rows), []
        wrap: Callable[[Array], Any] = torch.from_numpy if self._format == "torch" else np.asarray
        for stored, dtype in self._columns.values():
            if (values := take_rows([(stored, stored_rows)])) is not None:
                columns.append(values if dtype is None else wrap(values.astype(dtype, copy=False)))
            elif (ragged := stored.take_each(stored_rows)) is not None:
                columns.append([wrap(each.astype(dtype, copy=False)) for each in ragged])
            else:
                return super().samples(rows)
        return _samples_of(dict(zip(self._columns, columns, strict=True)))

    def batch(self, rows: Rows) -> Batch | None:
        batches = _take([(self, as_rows(rows))], None, [len(rows)]) if len(rows) else None
        return None if batches is None else next(batches)

    def arrays(self) -> Arrays | None:
        if self._columns is None:
            return None

        def take(rows: IntArray, sizes: list[int]) -> Iterator[Batch]:
            if (batches := _take([(self, rows)], None, sizes)) is None:
                raise ValueError("some of these rows have nulls, or lists of another length")
            return batches

        row_bytes = sum(column.stored.row_bytes for column in self._columns.values())
        return Arrays(take, None, as_collated, row_bytes, on_host=True)

    def take_jointly(self, parts: list[LeafRows], sizes: list[int]) -> Iterator[Batch] | None:
        own = [(it.reader, it.rows) for it in parts if isinstance(it.reader, HuggingFaceReader)]
        if len(own) < len(parts) or any(reader._dtypes != self._dtypes for reader, _ in own):
            return None
        return _take(own, np.concatenate([part.places for part in parts]), sizes)

    def draws(self) -> bool:
        return self._format == "custom"

    def reads_together(self) -> bool:
        if self._format == "numpy" and self.stands_for_getitem and self._columns is None:
            # In NumPy's format, `dataset[i]` keeps a scalar's stored dtype, but a batch may convert
            # it.
            return not self._converts_single_numbers
        # A transform that was set with `with_transform` is written for a whole batch.
        return self._format in (None, "torch", "numpy", "custom")

    @lazy_property
    def _converts_single_numbers(self) -> bool:
        row, batch = self.dataset[0], self.dataset[[0]]
        numbers = (name for name, value in row.items() if isinstance(value, np.number))
        return any(row[name].dtype != batch[name].dtype for name in numbers)

    @lazy_property
    def _stored(self) -> "dict[str, ChunkedColumn]":
        """The table's columns that a sample has. It is empty if the format has other options."""
        dataset, options = self.dataset, self.dataset.format
        has_options = options["format_kwargs"] or options["output_all_columns"]
        if has_options or not _has_row_mapping(dataset) or len(dataset) == 0:
            return {}
        from torchfedshard._formats.files.arrow_table import chunked_column

        names = [name for name in dataset.column_names if name in options["columns"]]
        return {name: chunked_column(dataset.data.table, name) for name in names}

    @lazy_property
    def _features(self) -> Any:
        return self.dataset.features  # Each access makes a copy.

    @lazy_property
    def _has_no_extensions(self) -> bool:
        """Hugging Face's extension types, such as ``Array2D``, convert rows in their own way."""
        return not any(column.is_extension for column in self._stored.values())

    @lazy_property
    def _columns(self) -> dict[str, _Column] | None:
        """The columns in torch's or NumPy's format, or ``None`` unless all are covered."""
        dataset, stored = self.dataset, self._stored if self._format in ("torch", "numpy") else {}
        if not stored or not all(it.is_numbers or it.is_text for it in stored.values()):
            return None
        first_row = self._stored_rows([0])
        if not all(column.is_regular_at(first_row) for column in stored.values()):
            return None
        # The dtypes are taken from a real row, since the format's rule for them differs between
        # releases.
        (sample,) = [dataset[0]] if self.stands_for_getitem else dataset.__getitems__([0])
        return {
            name: _Column(stored[name], None if stored[name].is_text else np.asarray(value).dtype)
            for name, value in sample.items()
        }

    @lazy_property
    def _dtypes(self) -> dict[str, str]:
        # They are compared by name, because NumPy takes None for float64.
        return {name: str(column.dtype) for name, column in (self._columns or {}).items()}

    @lazy_property
    def _mapping(self) -> IntArray | None:
        return _row_mapping(self.dataset)

    def _stored_rows(self, rows: Rows) -> IntArray:
        places = rows_within(rows, len(self.dataset))
        return places if self._mapping is None else self._mapping[places]


def _samples_of(columns: dict[str, Any]) -> list[object]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _take(
    parts: list[tuple[HuggingFaceReader, IntArray]], places: IntArray | None, sizes: list[int]
) -> Iterator[Batch] | None:
    """Return batches of the rows of datasets with equal columns, as ``take_rows`` places them."""
    from torchfedshard._formats.files.arrow_table import take_rows

    located = [(it._columns, it._stored_rows(rows)) for it, rows in parts if it._columns]
    if not located:
        return None
    taken = {}
    for name, (_, dtype) in located[0][0].items():
        values = take_rows([(columns[name].stored, rows) for columns, rows in located], places)
        if values is None:
            return None
        taken[name] = values, dtype

    def batch(start: int, stop: int) -> Batch:
        return {
            name: values[start:stop]
            if dtype is None
            else torch.from_numpy(values[start:stop].astype(dtype))
            for name, (values, dtype) in taken.items()
        }

    return starmap(batch, pairwise(accumulate(sizes, initial=0)))


def stored_column(dataset: Any, name: str, rows: IntArray) -> Array | list[object]:
    """Return these rows of a column as they are stored, whatever the dataset's format."""
    if _has_row_mapping(dataset):
        mapping = _row_mapping(dataset)
        values = dataset.data.column(name).take(rows if mapping is None else mapping[rows])
    else:
        values = dataset.with_format("arrow", columns=[name])[name].take(rows)
    from torchfedshard._formats.files.arrow_table import as_array_or_list

    return as_array_or_list(values)


def _has_row_mapping(dataset: object) -> bool:
    return hasattr(dataset, "_indices")


def _row_mapping(dataset: Any) -> IntArray | None:
    """Return the table's row for each index, or ``None`` if those are equal.

    ``shuffle``, ``select`` and ``filter`` keep this mapping in ``_indices``. It has no public name,
    and the public methods look its items up one at a time.
    """
    if dataset._indices is None:
        return None
    mapping: IntArray = dataset._indices.column(0).combine_chunks().to_numpy().astype(np.int64)
    return mapping
