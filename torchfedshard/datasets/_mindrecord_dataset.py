"""A map-style dataset over MindRecord files."""

import copy
import os
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchfedshard._core.arguments import plain_scalar
from torchfedshard._core.arrays import Array
from torchfedshard._formats.mindrecord.decode import Values
from torchfedshard._formats.mindrecord.reader import MindRecordReader
from torchfedshard.datasets._arrays.indices import Rows, rows_within
from torchfedshard.datasets._arrays.tree import Batch, is_text
from torchfedshard.datasets._reading.readers import Reader, reads


class MindRecordDataset:
    """A read-only, map-style dataset over MindRecord files of format 2.0 or 3.0.

    A sample is a dict of NumPy scalars and arrays, ``str`` and ``bytes``. The files are
    memory-mapped. Neither MindSpore nor the ``.db`` files are needed.

    Args:
        files: One path reads the whole set that the file belongs to. A list reads exactly those
            files, in that order.
        columns: The columns to read, in this order; by default all, sorted by name.

    Raises:
        ValueError: A file is encrypted, incomplete or damaged, or lacks one of ``columns``.
        ImportError: A scalar or string column needs msgpack, which is not installed.

    Examples:
        >>> dataset = MindRecordDataset("train.mindrecord", ["data"])  # doctest: +SKIP
        >>> dataset[0]["data"].shape  # doctest: +SKIP
        (499,)
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        columns: str | Iterable[str] | None = None,
    ) -> None:
        self._reader = MindRecordReader(files)
        names = self._reader.schema if columns is None else columns
        self._columns = self._reader.find_columns(names, "columns")
        self._reader.scan(self._columns)

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of a sample."""
        return tuple(column.name for column in self._columns)

    def column(self, name: str) -> Array:
        """Return one column of all rows, whether or not it is among ``columns``.

        Strings, bytes, and arrays whose shapes differ come as an array of objects.

        Args:
            name: The column.

        Raises:
            ValueError: The files have no such column, or a row is damaged.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be the name of one column, not {reprlib.repr(name)}")
        return self._reader.read_column(name)

    def __len__(self) -> int:
        return self._reader.num_rows

    def __getitem__(self, index: int) -> dict[str, Any]:
        if type(index) is int and 0 <= index < self._reader.num_rows:
            return self._reader.read_row(index, self._columns)
        if not hasattr(index := plain_scalar(index), "__index__"):
            raise TypeError(f"index must be an integer, not {reprlib.repr(index)}")
        return self._reader.read_row(rows_within([index], len(self)).item(), self._columns)

    def __repr__(self) -> str:
        columns = ", ".join(
            f"{column.name}: {column.type}{'' if column.shape is None else list(column.shape)}"
            for column in self._columns
        )
        return f"MindRecordDataset({len(self):,} rows; {columns})"

    def _read(self, rows: Rows) -> dict[str, Values]:
        return self._reader.read(rows_within(rows, len(self)), self._columns)


def narrowed(dataset: MindRecordDataset, names: Iterable[str]) -> MindRecordDataset:
    """Return a dataset over the same maps that decodes only these columns."""
    duplicate = copy.copy(dataset)
    duplicate._columns = dataset._reader.find_columns(names, "columns")
    return duplicate


@reads(MindRecordDataset)
class _RecordReader(Reader):
    dataset: MindRecordDataset

    def samples(self, rows: Rows) -> list[object]:
        batch = self.dataset._read(rows)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def batch(self, rows: Rows) -> Batch | None:
        batch = self.dataset._read(rows)
        is_stacked = all(isinstance(each, np.ndarray) or is_text(each) for each in batch.values())
        return batch if is_stacked else None

    def draws(self) -> bool:
        return False
