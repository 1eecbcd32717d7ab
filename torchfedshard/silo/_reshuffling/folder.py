"""The folder that holds one rank's arrivals while its job runs."""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._formats.memory_map import map_file

_PREFIX = "torchfedshard-arrivals-"


class Folder:
    """A new folder within ``store``, which many ranks and jobs may share.

    Nothing is kept across restarts, since nothing could show that the senders' data is unchanged.
    """

    def __init__(self, store: Path | None) -> None:
        store = Path(tempfile.gettempdir()) if store is None else store
        if store.exists() and not store.is_dir():
            raise ValueError(f"store={str(store)!r} is a file; pass a folder")
        store.mkdir(parents=True, exist_ok=True)
        for left_over in store.glob(_PREFIX + "?" * 32):
            with suppress(OSError):  # Which includes the timeout: its rank is still running.
                _remove(left_over, _lock(left_over))
        self.path = store / f"{_PREFIX}{secrets.token_hex(16)}"
        self._lock = _lock(self.path)
        self.path.mkdir(mode=0o700)

    def remove(self) -> None:
        _remove(self.path, self._lock)


class ArrivalFile:
    """Written by its rank, and mapped by each process that reads it. It never shrinks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes: Array = np.empty(0, np.uint8)

    def create(self) -> "ArrivalFile":
        self._path.touch(exist_ok=False)
        return self

    def write(self, data: Array, lengths: IntArray, offsets: IntArray) -> None:
        """Write consecutive pieces of ``data``, each at its own offset."""
        try:
            with self._path.open("r+b", buffering=0) as file:
                _native.write_pieces(file.fileno(), data, offsets_of(lengths), offsets)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None

    def mapped(self, size: int) -> Array:
        """Return the file's bytes, mapped anew if it has grown to ``size`` since."""
        if len(self._bytes) < size:
            self._bytes = np.frombuffer(map_file(self._path)[0], np.uint8)
        return self._bytes

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return ArrivalFile, (self._path,)


def _lock(folder: Path) -> FileLock:
    """The system releases it if its holder is killed."""
    lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire(timeout=0)
    return lock


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with suppress(OSError):
        os.remove(lock.lock_file)
