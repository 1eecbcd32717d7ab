"""A table of byte strings in a file without a name, which ends with its last process."""

import mmap
import os
import tempfile
from contextlib import suppress
from multiprocessing import reduction
from typing import Any

import numpy as np

from torchfedshard import _native

ENTRY_BYTES = _native.SharedTable.ENTRY_BYTES
_BYTES_PER_BUCKET = 512
"""A bucket takes 8 bytes, so the buckets take at most 1/64 of the budget."""


class SharedMemory:
    """Holds at most ``size`` bytes, its index included. Pages are taken when they are written."""

    def __init__(self, descriptor: int, size: int, num_buckets: int) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self._size, self._num_buckets = size, num_buckets
        self.is_full = False
        self.bytes = np.asarray(memoryview(_native.MemoryMap(descriptor, size, True)))
        self.table = _native.SharedTable(self.bytes.view(np.uint64), num_buckets)

    @classmethod
    def create(cls, budget: int, num_samples: int) -> "SharedMemory | None":
        """Return an empty table, or ``None`` if the budget or the system has no room for one."""
        size = budget - budget % mmap.PAGESIZE
        if size == 0 or not hasattr(os, "pwrite"):
            return None
        num_buckets = max(1, min(num_samples, size // _BYTES_PER_BUCKET))
        try:
            with _unnamed_file() as file:
                file.write(bytes(_native.SharedTable.index_bytes(num_buckets)))
                file.truncate(size)
                return cls(os.dup(file.fileno()), size, num_buckets)
        except OSError:
            return None

    def add(self, group: int, row: int, content: bytes) -> None:
        """Keep ``content`` under this key if there is room. It begins ``ENTRY_BYTES`` after the
        offset that ``table.find`` returns."""
        entry = bytes(ENTRY_BYTES) + content
        offset = self.table.reserve(len(entry))
        # Writing through the map would kill the process if the system had no page left.
        with suppress(OSError):
            if offset and os.pwrite(self._file.fileno(), entry, offset) == len(entry):
                self.table.publish(offset, group, row)
                return
        self.is_full = len(entry) < self._size // 2  # Otherwise smaller samples may still fit.

    def __del__(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[object, ...]:
        """Pass the open file to a worker that is being spawned. No other pickle may hold this."""
        return _in_worker, (reduction.DupFd(self._file.fileno()), self._size, self._num_buckets)


def _in_worker(descriptor: Any, size: int, num_buckets: int) -> SharedMemory:
    return SharedMemory(descriptor.detach(), size, num_buckets)


def _unnamed_file() -> Any:
    """Open a file without a name. On Linux it lies in memory, and takes no room in /dev/shm."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("torchfedshard-cache")
        os.fchmod(descriptor, 0o600)
        return os.fdopen(descriptor, "r+b")
    return tempfile.TemporaryFile()
