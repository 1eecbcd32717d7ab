"""How often each sample was read, by a process and its workers together."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import get_worker_info

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._distributed.ranks import has_process_group

_COUNT = np.dtype(np.int64)
# Each process id has its own lock, since a forked process may inherit a lock that another thread
# held.
_THREAD_LOCKS: dict[int, threading.Lock] = {}


class ReadCounts:
    """Keeps the counts in a mapped file without a name, which even a killed job cannot leave.

    The file has a row of counts for each rank. Row 0 belongs to the process that made the file. If
    that process starts ranks itself, as with ``torch.multiprocessing.spawn``, each of them gets a
    further row.
    """

    def __init__(self, size: int) -> None:
        if not hasattr(os, "lockf"):
            raise ValueError(
                "AuditedDataset is not supported on Windows, where workers cannot share a file "
                "that has no name; audit the job on Linux or macOS"
            )
        with tempfile.TemporaryFile() as file:
            self._open(size, os.dup(file.fileno()), os.getpid(), 0)

    def add(self, indices: IntArray | int) -> None:
        """Count atomically, because two workers may read one sample at the same time."""
        if (row := self._row()) >= len(self._table):
            self._map(row + 1)
        _native.count_rows(self._table[row], indices)

    def totals(self) -> IntArray:
        totals: IntArray = self._own_rows().sum(axis=0)
        return totals

    def reset(self) -> None:
        self._own_rows().fill(0)

    def __deepcopy__(self, memo: object) -> "ReadCounts":
        return self  # What a framework reads from its own copy is still read by the job.

    def __reduce__(self) -> tuple[object, ...]:
        return ReadCounts, (self.size,)  # A stored pickle cannot reach the file.

    def _open(self, size: int, descriptor: int, creator: int, inherited_row: int) -> None:
        self.size, self._descriptor = size, descriptor
        self._creator, self._inherited_row = creator, inherited_row
        self._table: Array = np.empty((0, size), _COUNT)
        weakref.finalize(self, os.close, descriptor)

    def _row(self) -> int:
        if not has_process_group():  # A spawned worker has none.
            return self._inherited_row
        reader = os.getpid() if get_worker_info() is None else os.getppid()
        return 0 if reader == self._creator else 1 + dist.get_rank()

    def _own_rows(self) -> Array:
        """Return this rank's row. Outside a process group, return the rows of all ranks."""
        row = self._row() if has_process_group() else None
        self._map(1 + (row or 0))
        return self._table if row is None else self._table[row : row + 1]

    def _map(self, min_rows: int) -> None:
        """Map the whole file, after growing it to ``min_rows`` if it is shorter."""
        width = max(self.size, 1)  # An empty file cannot be mapped.
        with self._locked():
            length = max(os.fstat(self._descriptor).st_size, min_rows * width * _COUNT.itemsize)
            if length > len(self._table) * width * _COUNT.itemsize:
                os.ftruncate(self._descriptor, length)
                counts = np.frombuffer(mmap.mmap(self._descriptor, length), _COUNT)
                self._table = counts.reshape(-1, width)[:, : self.size]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other processes from resizing the file. The system frees a killed process's lock.

        ``filelock`` would not do: its locks belong to an open file, which all workers share here.
        """
        with _THREAD_LOCKS.setdefault(os.getpid(), threading.Lock()):
            os.lockf(self._descriptor, os.F_LOCK, 0)
            try:
                yield
            finally:
                os.lockf(self._descriptor, os.F_ULOCK, 0)


def _send(counts: ReadCounts) -> tuple[Callable[..., ReadCounts], tuple[object, ...]]:
    descriptor = reduction.DupFd(counts._descriptor)
    return _receive, (counts.size, descriptor, counts._creator, counts._row())


def _receive(size: int, descriptor: Any, creator: int, row: int) -> ReadCounts:
    counts = ReadCounts.__new__(ReadCounts)
    counts._open(size, descriptor.detach(), creator, row)
    return counts


reduction.ForkingPickler.register(ReadCounts, _send)
