"""Picks the format of some files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchfedshard._formats.files.json_lines import JsonLinesSource
from torchfedshard._formats.files.listing import list_files
from torchfedshard._formats.files.parquet import ParquetSource
from torchfedshard._formats.files.source import Source
from torchfedshard._formats.files.tar import TarSource

_SOURCES: dict[str, type[Source]] = {
    "Parquet": ParquetSource,
    "JSON Lines": JsonLinesSource,
    "tar": TarSource,
}


def open_source(
    files: Any, columns: list[str] | None, options: Mapping[str, Any], cache_dir: Path
) -> Source:
    found = list_files(files, options)
    return _SOURCES[found[0].format](found, columns, cache_dir)
