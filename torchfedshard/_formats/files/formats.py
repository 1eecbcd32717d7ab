"""Picks the format of some files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchfedshard._formats.files.index import Indexes
from torchfedshard._formats.files.json_rows import JsonSource
from torchfedshard._formats.files.listing import list_files
from torchfedshard._formats.files.parquet import ParquetSource
from torchfedshard._formats.files.source import Source
from torchfedshard._formats.files.tar import TarSource
from torchfedshard._formats.files.values import AsTensor

_SOURCES: dict[str, type[Source[Any]]] = {
    "Parquet": ParquetSource,
    "JSON Lines": JsonSource,
    "tar": TarSource,
}


def open_source(
    files: object,
    columns: list[str] | None,
    options: Mapping[str, object],
    cache_dir: Path,
    as_tensor: AsTensor,
) -> Source[Any]:
    found = list_files(files, options)
    return _SOURCES[found[0].format](found, columns, Indexes(cache_dir), as_tensor)
