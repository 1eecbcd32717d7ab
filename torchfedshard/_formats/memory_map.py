"""Maps a file without keeping it open, so that thousands fit under the limit on open files."""

import mmap
import os
import sys

from torchfedshard import _native
from torchfedshard._core.files import PathLike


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
