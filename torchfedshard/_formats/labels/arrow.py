"""One column of Parquet, Feather or Arrow files."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.extras import import_extra
from torchfedshard._formats.labels.columns import ColumnKey, choose_column
from torchfedshard._formats.labels.limits import check_rows
from torchfedshard._formats.labels.values import from_texts, joined

if TYPE_CHECKING:
    import pyarrow as pa

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_arrow(paths: list[Path], column: ColumnKey, file_format: str, root: Path | None) -> Array:
    """Below ``root``, a folder named ``key=value`` is a further column, as Hive writes them."""
    parts, sizes = [], [0]
    for path in paths:
        folders = (name.partition("=") for name in path.relative_to(root or path).parts[:-1])
        keys = {key: unquote(value) for key, equals, value in folders if equals}
        part, size = _read_file(path, column, file_format, keys, sum(sizes))
        parts.append(part)
        sizes.append(size)
    if all(isinstance(part, str) for part in parts):
        return np.repeat(from_texts(parts, lambda text: str(paths[parts.index(text)])), sizes[1:])
    if any(isinstance(part, str) for part in parts):
        raise ValueError(f"{root} has the column in some files, and in the folder name of others")
    return joined(parts, paths)


def _read_file(
    path: Path, column: ColumnKey, file_format: str, keys: dict[str, str], rows_before: int
) -> tuple["pa.ChunkedArray", int]:
    """Return the column, or the one value that the file's folder gives it, and the rows."""
    arrow = import_extra("pyarrow", extra="parquet", purpose=f"Reading {file_format}")
    with path.open("rb") as file:  # Given a name, Arrow might take it for a URL.
        try:
            stored, num_rows, read = _parquet(file) if file_format == "Parquet" else _ipc(path)
            check_rows(rows_before + num_rows, path)
            names = [*stored, *(key for key in keys if key not in stored)]
            name = names[choose_column(column, names, path)]
            if names.count(name) > 1:
                raise ValueError(f"{path} has several columns named {name!r}; rename them")
            if name not in stored:
                if keys[name] == _HIVE_NULL:
                    raise ValueError(f"{path} has no {name!r}; fix or remove those samples")
                return keys[name], num_rows
            values = read(name)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if values.null_count:
        row = int(values.is_null().to_numpy().argmax())
        raise ValueError(f"{path} has no {name!r} in row {row}; fix or remove that sample")
    if arrow.types.is_decimal(values.type):
        values = values.cast(arrow.int64() if values.type.scale == 0 else arrow.float64())
    return np.array(values.to_numpy()), num_rows


def _parquet(file: BinaryIO) -> tuple[list[str], int, Callable[[str], "pa.ChunkedArray"]]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file)
    names, num_rows = table.schema_arrow.names, table.metadata.num_rows
    return names, num_rows, lambda name: table.read([name], use_threads=False).column(name)


def _ipc(path: Path) -> tuple[list[str], int, Callable[[str], "pa.ChunkedArray"]]:
    """Feather is Arrow's file format. Hugging Face's ``.arrow`` files are its stream format."""
    from pyarrow import ipc, memory_map

    source = memory_map(str(path))
    open_source = ipc.open_file if source.read_at(6, 0) == b"ARROW1" else ipc.open_stream
    names = open_source(source).schema.names

    def read(position: int) -> "pa.ChunkedArray":
        source.seek(0)
        options = ipc.IpcReadOptions(included_fields=[position], use_threads=False)
        return open_source(source, options=options).read_all().column(0)

    return names, len(read(0)), lambda name: read(names.index(name))
