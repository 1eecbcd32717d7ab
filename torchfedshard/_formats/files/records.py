"""Formats whose rows lie one after another, and are found by a scan."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from zlib_ng import zlib_ng

from torchfedshard._formats.files.index import Index, index_of
from torchfedshard._formats.files.limits import MAX_BLOCK_BYTES, check_size
from torchfedshard._formats.files.source import Block, Source, Summary
from torchfedshard._formats.files.storage import File, Read

# These cut files into blocks, and so belong to the order that a seed gives.
_BLOCK_ROWS, _BLOCK_BYTES = 4096, 16 << 20

Decode = Callable[[Read, int], dict[str, Any]]


class Scan(io.RawIOBase):
    """One pass over a file's unpacked bytes."""

    def __init__(self, file: File) -> None:
        self.file, self._stream = file, file.unpacked()
        self.columns: dict[str, Any] = {}
        """Its keys are the names that have been met."""
        self.checksum = self.size = self.size_without_zeros = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read_buffer(len(buffer)).to_pybytes()
        buffer[: len(data)] = data
        self.checksum = zlib_ng.crc32(data, self.checksum)
        if filled := len(data.rstrip(b"\0")):
            self.size_without_zeros = self.size + filled
        self.size += len(data)
        if self.file.compression:
            what = f"once unpacked, {self.file.name}"
            check_size(self.size, MAX_BLOCK_BYTES, what, "decompress it, or split it")
        return len(data)


class RecordSource(Source):
    """A compressed file cannot seek, so it is one block."""

    fields: ClassVar[list[tuple[str, pa.DataType]]]
    """What the index holds of a row besides its ``start`` and ``stop``."""

    def __init__(self, files: list[File], columns: list[str] | None, cache_dir: Path) -> None:
        self.by_offset = all(file.store.is_local and not file.compression for file in files)
        super().__init__(files, columns, cache_dir)

    @abstractmethod
    def records(self, scan: Scan) -> Iterator[tuple[Any, ...]]:
        """Read ``scan`` to its end, and yield each row's start, stop and ``fields``."""

    @abstractmethod
    def decoder(self, file: File, batch: pa.RecordBatch) -> Decode:
        """Return a function that gives a row of this block. ``batch`` is the block's index."""

    def summarise(self, file: File) -> Summary:
        index = index_of(file, self._scan, self.cache_dir)
        batches = [batch for batch in map(index.batch, range(index.num_batches)) if len(batch)]
        num_bytes = batches[-1]["stop"][-1].as_py() if batches and not self.by_offset else 0
        return Summary(list(map(len, batches)), num_bytes, index.columns, index.checksum)

    def load(self, block: int) -> pa.RecordBatch:
        file, number = self.locate(block)
        batch = index_of(file, self._scan, self.cache_dir).batch(number)
        if self.by_offset:
            return batch
        offsets = np.append(batch["start"].to_numpy(), batch["stop"][-1].as_py())
        first, last = offsets[[0, -1]].tolist()
        if file.compression:
            with file.decoding():
                data = file.unpacked().read_buffer(last)[first:]
        else:
            data = pa.py_buffer(file.read(first, last))
        buffers = [None, pa.py_buffer(offsets - first), data]
        column = pa.Array.from_buffers(pa.large_binary(), len(batch), buffers)
        return batch.append_column("data", column)

    def open(self, block: int, batch: pa.RecordBatch) -> Block:
        file, _ = self.locate(block)
        decode = self.decoder(file, batch)
        loaded = None if self.by_offset else _reads_from(batch)

        def samples(rows: list[int]) -> list[dict[str, Any]]:
            with file.local_reads() if loaded is None else nullcontext(loaded) as read:
                return [decode(read, row) for row in rows]

        return Block(samples)

    def _scan(self, file: File) -> Index:
        schema = pa.schema([("start", pa.int64()), ("stop", pa.int64()), *self.fields])
        batches: list[pa.RecordBatch] = []
        rows: list[tuple[Any, ...]] = []

        def end_block() -> None:
            batches.append(pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema))))
            rows.clear()

        with file.decoding():
            for record in self.records(scan := Scan(file)):
                is_full = rows and (
                    len(rows) == _BLOCK_ROWS or record[1] - rows[0][0] > _BLOCK_BYTES
                )
                if is_full:
                    end_block()
                rows.append(record)
        end_block()
        if file.compression:
            batches = pa.Table.from_batches(batches).combine_chunks().to_batches() or batches
        return Index(len(batches), batches.__getitem__, list(scan.columns), scan.checksum)


def _reads_from(batch: pa.RecordBatch) -> Read:
    data, first = memoryview(batch["data"].buffers()[2]), batch["start"][0].as_py()
    return lambda start, stop: bytes(data[start - first : stop - first])
