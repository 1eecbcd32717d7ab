"""Keeps memory-mapped arrays mapped: when they are pickled, and when there are thousands."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import PathLike
from torchfedshard._formats.memory_map import map_file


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
        # Changes to a copy-on-write map never reach its file.
        if not (isinstance(root, np.memmap) and root.filename and root.mode != "c" and array.size):
            return None
        path = str(root.filename)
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


def map_saved_array(path: Path) -> Array:
    """Return what ``np.load(path, mmap_mode="r")`` does, without keeping the file open."""
    loaded = np.load(path, mmap_mode="r")
    return _map(path, "r", loaded.offset, loaded.dtype, loaded.shape, loaded.strides)


def _map(path: PathLike, mode: str, offset: int, dtype: Any, shape: Any, strides: Any) -> Array:
    data = map_file(path, writable=mode == "r+")[0]
    array = np.ndarray.__new__(np.memmap, shape, dtype, data, offset, strides)
    array.filename, array.mode, array.offset = os.fspath(path), mode, offset
    return array


def _file_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
