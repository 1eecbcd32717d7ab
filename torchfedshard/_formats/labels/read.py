"""Tells the format of a label file from its first bytes, and calls its reader."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.arrays import Array
from torchfedshard._core.files import PathLike, as_path
from torchfedshard._formats.gzip import open_decompressed
from torchfedshard._formats.idx import is_idx, read_idx, read_idx_shape
from torchfedshard._formats.labels.arrays import map_npy, read_mat, read_npz
from torchfedshard._formats.labels.arrow import read_arrow
from torchfedshard._formats.labels.columns import ColumnKey, check_shape, column_of_array
from torchfedshard._formats.labels.folders import parts_in, read_image_folder
from torchfedshard._formats.labels.json_files import read_json
from torchfedshard._formats.labels.mindrecord import is_mindrecord, read_mindrecord
from torchfedshard._formats.labels.table import read_table
from torchfedshard._formats.labels.text import suffix_of
from torchfedshard._formats.labels.values import joined, one_hot_classes, typed_labels

_UNPACK, _EXPORT = "unpack it first", "save the labels as CSV, .npy or Parquet"
_NOT_READ = {
    rb"PK\x03\x04": f"a zip archive or a workbook; unpack it, or {_EXPORT}",
    rb"\xd0\xcf\x11\xe0": f"an Excel workbook; {_EXPORT}",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    rb"BZh[1-9]1AY": f"compressed with bzip2; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard; {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar": f"a 7z, RAR or tar archive; {_UNPACK}",
    rb"\x89HDF|MATLAB 7\.3": f"an HDF5 file, as MATLAB's -v7.3 files are too; {_EXPORT}",
    rb"SQLite format 3\0": f"an SQLite database; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, which is never loaded; {_EXPORT}",
}
_BY_START = {
    b"\x93NUMPY": "NumPy",
    b"PAR1\x15": "Parquet",
    b"ARROW1\0": "Arrow",
    b"MATLAB 5.0 MAT": "MATLAB",
}
_BY_SUFFIX = {".npy": "NumPy", ".npz": "npz", ".parquet": "Parquet", ".arrow": "Arrow"}
_ZIPPED = {".xlsx": "an Excel workbook", ".ods": "a spreadsheet", ".pt": "a torch file"}


def read_labels(
    path: PathLike | Sequence[PathLike],
    column: str | int | None = None,
    *,
    header: bool | None = None,
) -> Array:
    """Read one label for each sample from a file, in the dataset's order.

    Args:
        path: A CSV, TSV, text list, JSON Lines, LEAF JSON, ``.npy``, ``.npz``, ``.mat``, IDX,
            Parquet, Feather or MindRecord file. Or a list of such files, or a folder of parts, or
            a folder in ``ImageFolder``'s layout. IDX, text and JSON may be gzipped.
        column: A name, in any letter case, or a number from 0. By default the only column, or the
            one with a usual name such as ``label``. For LEAF, ``"user"`` gives each sample's user.
        header: Whether a text table starts with column names, where that is not evident.

    Returns:
        The labels: int64 for whole numbers, float64 for other numbers, and strings for text, which
        includes "NA" and "007". One-hot rows give the number of their class.

    Raises:
        ValueError: The file is damaged or of another format, the column is not evident, or it is
            unclear whether a row is a sample. The message names the line and the remedy.

    Examples:
        >>> _ = Path("train.csv").write_text("file;Label\\na.png;cat\\nb.png;NA\\n")
        >>> read_labels("train.csv").tolist()
        ['cat', 'NA']
    """
    source = list(map(as_path, path)) if isinstance(path, list | tuple) else as_path(path)
    values = read_values(source, column, header)
    first = source[0] if isinstance(source, list) else source
    return typed_labels(values if values.ndim == 1 else one_hot_classes(values, first), first)


def read_values(source: Path | list[Path], column: ColumnKey, header: bool | None) -> Array:
    """Return a column as it is stored. Where each sample has several numbers, that is a matrix."""
    if column is not None and not isinstance(column, str):
        column = as_int(column, "column")
    header = None if header is None else as_flag(header, "header")
    paths = source if isinstance(source, list) else [source]
    if not paths:
        raise ValueError("path is an empty list; name at least one file")
    folder = paths[0] if len(paths) == 1 and paths[0].is_dir() else None
    paths = (parts_in(folder) or paths) if folder else paths
    formats = {_format_of(path): path for path in paths}
    if len(formats) > 1 or (len(paths) > 1 and "an image folder" in formats):
        kinds = " and ".join(f"{path} is {name}" for name, path in formats.items())
        raise ValueError(f"{kinds}; a list must name files of one format")
    (file_format,) = formats
    if header is not None and file_format != "text":
        raise ValueError(f"header applies to text tables, but {paths[0]} is {file_format}; omit it")

    if file_format == "text":
        return read_table(paths, column, header)
    if file_format == "MindRecord":  # One path stands for its whole set.
        return joined([read_mindrecord(paths if folder else source, column, paths[0])], paths)
    if file_format in ("Parquet", "Arrow"):
        return read_arrow(paths, column, file_format, folder)
    return joined([_read_part(file_format, path, column) for path in paths], paths)


def _read_part(file_format: str, path: Path, column: ColumnKey) -> Array:
    if file_format == "NumPy":
        return column_of_array(map_npy(path), column, path)
    if file_format == "IDX":
        check_shape(read_idx_shape(path), path)  # Refuses images before reading them.
        return column_of_array(read_idx(path), column, path)
    if file_format != "an image folder":
        return {"JSON": read_json, "npz": read_npz, "MATLAB": read_mat}[file_format](path, column)
    if column is not None:
        raise ValueError(f"{path} is an image folder, which has no column {column!r}; leave it out")
    return read_image_folder(path)


def _format_of(path: Path) -> str:
    if path.is_dir():
        return "an image folder"
    with open_decompressed(path) as file:
        head = file.read(512)
    suffix = suffix_of(path)
    known = (name for start, name in _BY_START.items() if head.startswith(start))
    if file_format := next(known, _BY_SUFFIX.get(suffix)):
        return file_format
    if is_mindrecord(path, head):
        return "MindRecord"
    if is_idx(head):
        return "IDX"
    for pattern, problem in _NOT_READ.items():
        if re.match(pattern, head, re.DOTALL):
            problem = f"{_ZIPPED[suffix]}; {_EXPORT}" if suffix in _ZIPPED else problem
            raise ValueError(f"{path} is {problem}")
    opening = "".join(head.decode(json.detect_encoding(head), "replace").split())
    return "JSON" if suffix in (".json", ".jsonl") or opening.startswith('{"') else "text"
