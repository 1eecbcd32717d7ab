"""The files that arrivals are written to: in memory, or on disk."""

from pathlib import Path
from typing import Protocol

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._formats.memory_map import map_file


class WritableFile(Protocol):
    def write(self, data: Array, lengths: IntArray, offsets: IntArray) -> None:
        """Write consecutive pieces of ``data``, each at its own offset."""

    def window(self, offset: int, size: int) -> Array | None:
        """Return this range's memory to receive into, or ``None`` if ``write`` must copy."""


class MemoryFile:
    """A file in memory. With a size, it is written in any order, and else from front to back."""

    def __init__(self, size: int | None) -> None:
        self.data: bytearray | Array = bytearray() if size is None else np.empty(size, np.uint8)

    def write(self, data: Array, lengths: IntArray, offsets: IntArray) -> None:
        if isinstance(self.data, bytearray):
            self.data += data.data
            return
        for piece, offset in zip(np.split(data, lengths.cumsum()), offsets, strict=False):
            self.data[offset : offset + len(piece)] = piece

    def window(self, offset: int, size: int) -> Array | None:
        return None if isinstance(self.data, bytearray) else self.data[offset : offset + size]


class DiskFile:
    """A file that its rank writes, and that each reading process maps. It never shrinks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes: Array = np.empty(0, np.uint8)

    def create(self) -> "DiskFile":
        self._path.touch(0o600, exist_ok=False)
        return self

    def write(self, data: Array, lengths: IntArray, offsets: IntArray) -> None:
        try:
            with self._path.open("r+b", buffering=0) as file:
                _native.write_pieces(file.fileno(), data, offsets_of(lengths), offsets)
        except OSError as error:  # The error of a failed write does not name the file.
            raise OSError(error.errno, error.strerror, str(self._path)) from None

    def window(self, offset: int, size: int) -> Array | None:
        return None

    def mapped(self, size: int) -> Array:
        """Return the file's bytes. Map it again if the last map is shorter than ``size``."""
        if len(self._bytes) < size:
            self._bytes = np.frombuffer(map_file(self._path)[0], np.uint8)
        return self._bytes

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return DiskFile, (self._path,)
