"""Keeps what the scan of a file found, so that a machine scans it once. See docs/formats.md."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from filelock import FileLock

from torchfedshard._core.arguments import check_version
from torchfedshard._core.files import atomic_write, make_private_folder
from torchfedshard._formats.files.storage import File, StorageError
from torchfedshard._formats.memory_map import map_file

_VERSION = 1


class Index(NamedTuple):
    num_batches: int
    batch: Callable[[int], pa.RecordBatch]
    columns: list[str]
    checksum: int
    """Of the content, so it is equal for copies of the file, whose versions differ."""


def index_of(file: File, scan: Callable[[File], Index], cache_dir: Path) -> Index:
    digest = hashlib.sha256(
        json.dumps([file.address, file.size, file.version]).encode()
    ).hexdigest()
    path = cache_dir / "files" / digest[:2] / f"v{_VERSION}-{digest[:32]}.arrow"
    if index := _read(path):
        return index
    try:
        make_private_folder(path.parent)
        with FileLock(path.with_suffix(".lock")) as lock:
            if not (index := _read(path)):  # Unless another process has written it meanwhile.
                _write(index := scan(file), path)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot keep the index of {file.name}: {error}; pass a cache_dir that can be written"
        ) from error
    with suppress(OSError):
        os.remove(lock.lock_file)
    return index


def _read(path: Path) -> Index | None:
    """Return ``None`` for an index that is missing or damaged."""
    try:
        reader = pa.ipc.open_file(pa.py_buffer(map_file(path)[0]))
        header = json.loads((reader.schema.metadata or {})[b"torchfedshard"])
        version, columns, checksum = header["version"], header["columns"], header["checksum"]
    except (OSError, ValueError, KeyError):
        return None
    check_version(version, _VERSION, str(path))
    return Index(reader.num_record_batches, reader.get_batch, columns, checksum)


def _write(index: Index, path: Path) -> None:
    header = {"version": _VERSION, "columns": index.columns, "checksum": index.checksum}
    schema = index.batch(0).schema.with_metadata({"torchfedshard": json.dumps(header)})
    with atomic_write(path) as file, pa.ipc.new_file(file, schema) as writer:
        for number in range(index.num_batches):
            writer.write_batch(index.batch(number))
