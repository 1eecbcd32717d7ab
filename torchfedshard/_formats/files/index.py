"""Keeps what the scan of a file found, so that a machine scans it once. See docs/formats.md."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from filelock import FileLock

from torchfedshard._core.arguments import check_version
from torchfedshard._core.files import atomic_write, make_private_folder
from torchfedshard._formats.files.file import File
from torchfedshard._formats.files.storage import StorageError
from torchfedshard._formats.memory_map import map_file

_VERSION = 2


class Index(NamedTuple):
    num_batches: int
    batch: Callable[[int], pa.RecordBatch]
    header: dict[str, Any]
    """What the format has learnt about the whole file, as JSON values."""

    @classmethod
    def of(cls, batches: list[pa.RecordBatch], header: dict[str, Any]) -> "Index":
        return cls(len(batches), batches.__getitem__, header)


class Indexes:
    """The indexes of one dataset's files."""

    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / "files"
        self._in_memory: dict[str, Index] = {}
        """Those of files without a version, since a later job could not tell if they still hold."""

    def get(self, file: File, scan: Callable[[File], Index], topic: Sequence[int] = ()) -> Index:
        """Return ``scan(file)``, or its earlier result. A file has an index for each ``topic``."""
        key = [*file.store.address_of(file.path), file.size, file.version, *topic]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        if not file.version:
            if digest not in self._in_memory:
                self._in_memory[digest] = scan(file)
            return self._in_memory[digest]
        path = self._folder / digest[:2] / f"v{_VERSION}-{digest[:32]}.arrow"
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
                f"cannot keep the index of {file.name}: {error}; pass a cache_dir that can be "
                "written"
            ) from error
        with suppress(OSError):
            os.remove(lock.lock_file)
        return index


def _read(path: Path) -> Index | None:
    """Return ``None`` for an index that is missing or damaged."""
    try:
        reader = pa.ipc.open_file(pa.py_buffer(map_file(path)[0]))
        header = json.loads((reader.schema.metadata or {})[b"torchfedshard"])
        version = header.pop("version")
    except (OSError, ValueError, KeyError):
        return None
    check_version(version, _VERSION, str(path))
    return Index(reader.num_record_batches, reader.get_batch, header)


def _write(index: Index, path: Path) -> None:
    header = json.dumps({"version": _VERSION, **index.header})
    schema = index.batch(0).schema if index.num_batches else pa.schema([])
    schema = schema.with_metadata({"torchfedshard": header})
    with atomic_write(path) as file, pa.ipc.new_file(file, schema) as writer:
        for number in range(index.num_batches):
            writer.write_batch(index.batch(number))
