"""One file: its memory map, and where its records lie."""

from typing import Literal, NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._formats.memory_map import FileId, map_file
from torchfedshard._formats.mindrecord.header import Header, damage_error

RecordKind = Literal["raw", "blob"]


class RecordSpans(NamedTuple):
    """Record ``i`` is ``buffer[spans[i, 0] : spans[i, 1]]``."""

    buffer: memoryview | bytes
    spans: IntArray


class RecordFile:
    """Maps its file on first use, so a process that unpickles it gets a map of its own."""

    def __init__(self, header: Header) -> None:
        self.header = header
        status = header.path.stat()
        self._modified, self._file_id = status.st_mtime_ns, FileId.of(status)
        self._buffer: memoryview | None = None
        self._spans: dict[RecordKind, IntArray] = {}

    def records(self, kind: RecordKind) -> RecordSpans:
        buffer = self._mapped()
        if kind not in self._spans:
            groups = self.header.raw_groups if kind == "raw" else self.header.blob_groups
            data = np.frombuffer(buffer, np.uint8)
            try:
                parts = [_native.find_records(data, *group) for group in groups]
            except ValueError as error:
                raise damage_error(self.header.path, error) from None
            self._spans[kind] = np.concatenate([np.empty((0, 2), np.int64), *parts])
        return RecordSpans(buffer, self._spans[kind])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_buffer": None}

    def _mapped(self) -> memoryview:
        if self._buffer is None:
            path = self.header.path
            data, status = map_file(path)
            written = status.st_size, status.st_mtime_ns
            is_changed = written != (self.header.file_size, self._modified)
            if is_changed or self._file_id.is_replaced_by(status):
                raise ValueError(f"{path} has changed since it was opened; build a new dataset")
            self._buffer = data
        return self._buffer
