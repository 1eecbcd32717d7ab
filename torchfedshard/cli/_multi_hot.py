"""Reads a samples x labels table: a matrix, a column of vectors, or several columns."""

import re
import reprlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._formats.labels.columns import ColumnKey
from torchfedshard._formats.labels.read import read_labels, read_values


def read_hot_table(
    source: Path | list[Path], column: ColumnKey, columns: str | None, header: bool | None
) -> Array:
    if columns is None and (table := read_values(source, column, header)).ndim == 2:
        return table
    if columns is not None and column is None:
        return np.stack([_read_column(source, each, header) for each in _columns(columns)], axis=1)
    raise ValueError(
        "multi-hot labels are a matrix, a column of vectors, or one column for each label; "
        f"list those of {source} as --columns A,B,..., and leave out --column"
    )


def _columns(text: str) -> Iterator[int | str]:
    for column in map(str.strip, text.split(",")):
        if numbers := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", column):
            ends = int(numbers[1]), int(numbers[2] or numbers[1])
            yield from range(min(ends), max(ends) + 1)
        else:
            yield column


def _read_column(source: Path | list[Path], column: int | str, header: bool | None) -> Array:
    values = read_labels(source, column, header=header)
    for yes, no in ((1, 0), (1, -1), ("True", "False"), ("true", "false")):
        if ((values == yes) | (values == no)).all():
            return np.asarray(values == yes)
    raise ValueError(
        f"column {column!r} of {source} has the values "
        f"{reprlib.repr(np.unique(values).tolist())}, but a multi-hot column has 0 and 1, "
        "-1 and 1, or False and True; leave it out of --columns"
    )
