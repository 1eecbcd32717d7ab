"""One file: its memory map, and where its records lie."""

import mmap
from typing import Any, Literal, NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._formats.mindrecord.header import Header, damaged

Kind = Literal["raw", "blob"]


class RecordSpans(NamedTuple):
    """Record ``i`` is ``buffer[extents[i, 0] : extents[i, 1]]``."""

    buffer: mmap.mmap | bytes
    extents: IntArray


class RecordFile:
    """Maps its file on first use, so a process that unpickles it gets a map of its own."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self._modified = header.path.stat().st_mtime_ns
        self._buffer: mmap.mmap | None = None
        self._extents: dict[Kind, IntArray] = {}

    def records(self, kind: Kind) -> RecordSpans:
        buffer = self._mapped()
        if kind not in self._extents:
            areas = self.header.raw_areas if kind == "raw" else self.header.blob_areas
            data = np.frombuffer(buffer, np.uint8)
            try:
                parts = [_native.find_records(data, *area) for area in areas]
            except ValueError as error:
                raise damaged(self.header.path, error) from None
            self._extents[kind] = np.concatenate([np.empty((0, 2), np.int64), *parts])
        return RecordSpans(buffer, self._extents[kind])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffer": None}

    def _mapped(self) -> mmap.mmap:
        if self._buffer is None:
            path = self.header.path
            status = path.stat()
            if (status.st_size, status.st_mtime_ns) != (self.header.file_size, self._modified):
                raise ValueError(f"{path} has changed since it was opened; build a new dataset")
            with open(path, "rb") as file:
                self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._buffer
