"""Pickles memory-mapped arrays without their data, and maps files without keeping them open."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.types import DType
from torchfedshard._formats.memory_map import FileId, map_file


@dataclass(frozen=True)
class MappedView:
    """Where an array lies in a file. Unpickling it gives the array, mapped anew."""

    path: str
    file_id: FileId
    mode: str
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: object) -> "MappedView | None":
        """Return where ``array`` lies in a file, or ``None`` if no named file holds its values."""
        if not isinstance(array, np.ndarray):
            return None
        # Follow `base` to the original array. A sliding window has a helper object in that chain.
        root = array
        base: object = array
        while (base := getattr(base, "base", None)) is not None:
            root = base if isinstance(base, np.ndarray) else root
        # Changes to a copy-on-write map never reach its file.
        if not (isinstance(root, np.memmap) and root.filename and root.mode != "c" and array.size):
            return None
        path = str(root.filename)
        if (file_id := _file_id(_present_path(root))) is None:
            return None
        offset = root.offset + array.ctypes.data - root.ctypes.data
        mode = "r+" if array.flags.writeable else "r"
        return cls(path, file_id, mode, offset, array.dtype, array.shape, array.strides)

    def is_current(self) -> bool:
        """Whether the path still names the file that was mapped."""
        return _file_id(self.path) == self.file_id

    def __reduce__(self) -> tuple[object, ...]:
        layout = self.offset, self.dtype, self.shape, self.strides
        return _map, (self.path, self.mode, *layout, self.file_id)


def map_saved_array(path: Path) -> Array:
    """Return what ``np.load(path, mmap_mode="r")`` does, without keeping the file open."""
    loaded = np.load(path, mmap_mode="r")
    return _map(str(path), "r", loaded.offset, loaded.dtype, loaded.shape, loaded.strides)


def _map(
    path: str,
    mode: str,
    offset: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    file_id: FileId | None = None,
) -> Array:
    data, status = map_file(path, writable=mode == "r+")
    if file_id is not None and file_id.is_replaced_by(status):
        raise ValueError(f"{path} has been replaced since it was mapped; build a new dataset")
    array = np.ndarray.__new__(np.memmap, shape, dtype, data, offset, strides)
    array.filename, array.mode, array.offset = path, mode, offset
    return array


def _present_path(root: Any) -> str:
    """Return the mapped file's current path. Another file may have taken its original path.

    Only Linux reports that path, so other systems get the original one. On Windows, a mapped file
    cannot be replaced.
    """
    mapped = np.frombuffer(root.base, np.uint8)
    start, size = mapped.ctypes.data, mapped.size + -mapped.size % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{start + size:x}")
    except OSError:
        return str(root.filename)


def _file_id(path: str) -> FileId | None:
    try:
        return FileId.of(os.stat(path))
    except OSError:
        return None
