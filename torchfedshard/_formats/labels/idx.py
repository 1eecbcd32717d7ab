"""One column of an IDX file."""

from pathlib import Path

from torchfedshard._core.arrays import Array
from torchfedshard._formats.idx import read_idx, read_idx_shape
from torchfedshard._formats.labels.columns import Column, column_of_array, column_of_shape


def read_idx_column(path: Path, column: Column) -> Array:
    column_of_shape(read_idx_shape(path), column, path)  # Refuses images before unpacking them.
    return column_of_array(read_idx(path), column, path)
