"""Maps a file without keeping it open, so that thousands fit under the limit on open files."""

import mmap
import os
import platform
import sys
from typing import NamedTuple

from torchfedshard import _native
from torchfedshard._core.files import PathLike


class FileId(NamedTuple):
    """Tells a file from one that later takes its name."""

    host: str
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileId":
        return cls(platform.node(), status.st_ino)

    def is_replaced_by(self, status: os.stat_result) -> bool:
        """On another host the same data may well be another file, so nothing is known there."""
        return self.host == platform.node() and self.inode != status.st_ino


def map_file(path: PathLike, *, writable: bool = False) -> tuple[memoryview, os.stat_result]:
    """Return the file's bytes, and the status of the very file that was mapped."""
    with open(path, "r+b" if writable else "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size == 0:  # No system maps an empty file.
            return memoryview(b""), status
        if sys.platform == "win32":  # A map holds a handle there, and those have no low limit.
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            return memoryview(mmap.mmap(file.fileno(), 0, access=access)), status
        return memoryview(_native.MemoryMap(file.fileno(), status.st_size, writable)), status
