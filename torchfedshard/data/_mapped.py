"""Keeps memory-mapped arrays mapped: when they are pickled, and when there are thousands."""

import contextlib
import mmap
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array


@dataclass(frozen=True)
class MappedView:
    """Where an array lies in a file. Unpickling it gives the array, mapped anew."""

    path: str
    file_id: tuple[int, int]
    mode: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> "MappedView | None":
        """Return ``None`` unless a named file holds what ``array`` shows."""
        root = array
        while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
            root = root.base
        if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
            return None
        # Changes to a copy-on-write map never reach its file.
        if root.filename is None or root.mode == "c" or array.size == 0:
            return None
        path = os.fspath(root.filename)
        if (file_id := _file_id(path)) is None:
            return None
        offset = root.offset + array.ctypes.data - root.ctypes.data
        mode = "r+" if array.flags.writeable else "r"
        return cls(path, file_id, mode, offset, array.dtype, array.shape, array.strides)

    def is_current(self) -> bool:
        """Whether the path still names the file that was mapped."""
        return _file_id(self.path) == self.file_id

    def __reduce__(self) -> tuple[Any, ...]:
        return _map, (self.path, self.mode, self.offset, self.dtype, self.shape, self.strides)


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, if ``count`` maps would use more than half of it."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * count:
        wanted = 2 * count if hard < 0 else min(2 * count, hard)
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower, unstated ceiling.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _map(
    path: str, mode: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), offset, strides)


def _file_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
