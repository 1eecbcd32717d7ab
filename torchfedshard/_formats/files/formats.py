"""Picks the format of some files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchfedshard._formats.files.file_set import FileSet
from torchfedshard._formats.files.index import Indexes
from torchfedshard._formats.files.json_rows import JsonFiles
from torchfedshard._formats.files.listing import list_files
from torchfedshard._formats.files.parquet import ParquetFiles
from torchfedshard._formats.files.tar import TarFiles
from torchfedshard._formats.files.values import AsTensor

_FILE_SETS: dict[str, type[FileSet[Any]]] = {
    "Parquet": ParquetFiles,
    "JSON Lines": JsonFiles,
    "tar": TarFiles,
}


def open_files(
    files: object,
    columns: list[str] | None,
    options: Mapping[str, object],
    cache_dir: Path,
    as_tensor: AsTensor,
) -> FileSet[Any]:
    found = list_files(files, options)
    return _FILE_SETS[found[0].format](found, columns, Indexes(cache_dir), as_tensor)
