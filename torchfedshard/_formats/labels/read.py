"""Tells the format of a label file from its first bytes, and calls its reader."""

import json
from pathlib import Path

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.arrays import Array
from torchfedshard._core.files import PathLike, as_path
from torchfedshard._formats.gzip import open_decompressed
from torchfedshard._formats.idx import is_idx, read_idx, read_idx_shape
from torchfedshard._formats.labels.columns import ColumnKey, column_of_array, column_of_shape
from torchfedshard._formats.labels.image_folder import read_image_folder
from torchfedshard._formats.labels.leaf import read_leaf
from torchfedshard._formats.labels.mindrecord import is_mindrecord, read_mindrecord
from torchfedshard._formats.labels.npy import map_npy
from torchfedshard._formats.labels.parquet import read_parquet
from torchfedshard._formats.labels.table import read_table
from torchfedshard._formats.labels.text import suffix_of
from torchfedshard._formats.labels.values import typed_labels


def read_labels(
    path: PathLike, column: str | int | None = None, *, header: bool | None = None
) -> Array:
    """Read one label for each sample, in the dataset's order.

    Whole numbers come as int64, fractions as float64, and text as strings, "NA" and "007"
    included. Where a row could be a sample or not, a ``ValueError`` names the line.

    Args:
        path: A ``.npy``, IDX, CSV, TSV, text list, Parquet, LEAF JSON or MindRecord file, or a
            folder of LEAF files or in ``ImageFolder``'s layout. IDX and text may be gzipped.
        column: A name, in any letter case, or a number from 0. By default the only column, or the
            one with a usual name such as ``label``. For LEAF, ``"user"`` gives each sample's user.
        header: Whether a text table starts with column names, where that is not evident.

    Example:
        >>> _ = Path("train.csv").write_text("file;Label\\na.png;cat\\nb.png;NA\\n")
        >>> read_labels("train.csv").tolist()
        ['cat', 'NA']
    """
    path = as_path(path)
    if column is not None and not isinstance(column, str):
        column = as_int(column, "column")
    header = None if header is None else as_flag(header, "header")
    file_format = _format_of(path)
    if file_format == "text":
        return typed_labels(read_table(path, column, header), path)
    if header is not None:
        raise ValueError(f"header applies to text tables, but {path} is {file_format}; omit it")
    return typed_labels(_read_other(file_format, path, column), path)


def _read_other(file_format: str, path: Path, column: ColumnKey) -> Array:
    if file_format == "NumPy":
        return column_of_array(map_npy(path), column, path)
    if file_format == "IDX":
        column_of_shape(read_idx_shape(path), column, path)  # Refuses images before reading them.
        return column_of_array(read_idx(path), column, path)
    if file_format == "Parquet":
        return read_parquet(path, column)
    if file_format == "MindRecord":
        return read_mindrecord(path, column)
    if file_format == "JSON":
        return read_leaf(sorted(path.glob("*.json")) if path.is_dir() else [path], column)
    if column is not None:
        raise ValueError(f"{path} is an image folder, which has no column {column!r}; leave it out")
    return read_image_folder(path)


def _format_of(path: Path) -> str:
    if path.is_dir():
        has_classes = any(map(Path.is_dir, path.iterdir()))
        return "JSON" if any(path.glob("*.json")) and not has_classes else "an image folder"
    with open_decompressed(path) as file:
        head = file.read(64)
    suffix = suffix_of(path)
    if head.startswith(b"\x93NUMPY") or suffix == ".npy":
        return "NumPy"
    if head.startswith(b"PAR1\x15") or suffix == ".parquet":
        return "Parquet"
    if is_mindrecord(path, head):
        return "MindRecord"
    if is_idx(head):
        return "IDX"
    opening = "".join(head.decode(json.detect_encoding(head), "replace").split())
    return "JSON" if suffix in (".json", ".jsonl") or opening.startswith('{"') else "text"
