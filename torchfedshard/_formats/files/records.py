"""Formats whose rows lie one after another, and are found by a scan."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from zlib_ng import gzip_ng, zlib_ng

from torchfedshard._core.warn import warn
from torchfedshard._formats.files import limits
from torchfedshard._formats.files.columns import Struct
from torchfedshard._formats.files.file import File, Read, Readable, Stream
from torchfedshard._formats.files.file_set import Block, FileSet, FileSummary, Sample
from torchfedshard._formats.files.index import Index

# These cut files into blocks, and so belong to the order that a seed gives.
_BLOCK_ROWS, _BLOCK_BYTES = 4096, 16 << 20
_PIECE_BYTES = 1 << 20

Decode = Callable[[Read, int], Sample]


class Scan(io.RawIOBase):
    """One pass over a file's unpacked bytes."""

    def __init__(self, file: File, unpacked: Readable) -> None:
        self.file, self._unpacked = file, unpacked
        self.is_compressed = not isinstance(unpacked, Stream)
        self.header: dict[str, Any] = {}
        """What the format adds to the index's header. It includes the names of the ``columns``."""
        self.checksum = self.size = self.size_without_zeros = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = _read(self._unpacked, len(buffer))
        buffer[: len(data)] = data
        self.checksum = zlib_ng.crc32(data, self.checksum)
        if filled := len(data.rstrip(b"\0")):
            self.size_without_zeros = self.size + filled
        self.size += len(data)
        if self.is_compressed:
            what = f"once unpacked, {self.file.name}"
            limits.check_size(self.size, limits.MAX_BLOCK_BYTES, what, "decompress it, or split it")
        return len(data)


@dataclass
class RecordSummary(FileSummary):
    header: dict[str, Any]
    """That of the file's index."""


class RecordFiles(FileSet[RecordSummary]):
    """A compressed file cannot seek, so it is one block."""

    fields: ClassVar[list[tuple[str, pa.DataType]]]
    """What the index holds of a row besides its ``start`` and ``stop``."""

    @abstractmethod
    def records(self, scan: Scan) -> Iterator[tuple[Any, ...]]:
        """Read ``scan`` to its end, and yield each row's start, stop and ``fields``."""

    @abstractmethod
    def decoder(self, file: File, batch: pa.RecordBatch) -> Decode:
        """Return a function that gives a row of this block. ``batch`` is the block's index."""

    @abstractmethod
    def row_type_of(self, files: list[tuple[File, RecordSummary]], names: list[str]) -> Struct: ...

    def unpacked(self, file: File) -> Readable:
        """Return the file's bytes, decompressed. That is a ``Stream`` if it is not compressed."""
        stream: Readable = Stream(file)
        if file.compression == "gzip":  # Unlike Arrow, it accepts the zeros that pad some files.
            stream = gzip_ng.GzipNGFile(fileobj=stream, mode="rb")  # type: ignore[no-untyped-call]
        elif file.compression:
            stream = pa.CompressedInputStream(pa.PythonFile(stream, "r"), file.compression)
        return stream

    def index_of(self, file: File) -> Index:
        return self.indexes.get(file, self._scan)

    def summarise(self, file: File) -> RecordSummary:
        num_batches, get_batch, header = self.index_of(file)
        batches = [batch for batch in map(get_batch, range(num_batches)) if len(batch)]
        is_held = batches and (header["compressed"] or not file.store.is_local)
        num_bytes = batches[-1]["stop"][-1].as_py() if is_held else 0
        sizes = list(map(len, batches))
        return RecordSummary(sizes, num_bytes, header["columns"], header["checksum"], header)

    def find_types(self, files: list[tuple[File, RecordSummary]], names: list[str]) -> Struct:
        if self.chosen is None and len(names) > limits.MAX_COLUMNS:
            raise ValueError(
                f"the rows have {len(names):,} different keys, such as {names[-1]!r}, and each "
                f"sample would get them all; name those that you need with columns=[...]"
            )
        if not any(file.size for file, _ in files):
            warn(
                f"{files[0][0].name} has no bytes, so the dataset is empty; was it written in full?"
            )
        is_compressed = any(summary.header["compressed"] for _, summary in files)
        self.by_offset = not (self.is_remote or is_compressed)
        return self.row_type_of(files, names)

    def load(self, block: int) -> pa.RecordBatch:
        file, number = self.locate(block)
        index = self.index_of(file)
        batch = index.batch(number)
        if self.by_offset:
            return batch
        offsets = np.append(batch["start"].to_numpy(), batch["stop"][-1].as_py())
        first, last = offsets[[0, -1]].tolist()
        if index.header["compressed"]:
            data = self._first_bytes(file, last)[first:]
        else:
            data = pa.py_buffer(file.read(first, last))
        buffers = [None, pa.py_buffer(offsets - first), data]
        column = pa.Array.from_buffers(pa.large_binary(), len(batch), buffers)
        return batch.append_column("data", column)

    def open(self, block: int, batch: pa.RecordBatch) -> Block:
        return self.open_with(self.decoder, block, batch)

    def open_with(
        self, decoder: Callable[[File, pa.RecordBatch], Decode], block: int, batch: pa.RecordBatch
    ) -> Block:
        file, _ = self.locate(block)
        decode = decoder(file, batch)
        loaded = None if self.by_offset else _reads_from(batch)

        def samples(rows: list[int]) -> list[Sample]:
            with file.local_reads() if loaded is None else nullcontext(loaded) as read:
                return [decode(read, row) for row in rows]

        return Block(samples)

    def _first_bytes(self, file: File, size: int) -> pa.Buffer:
        buffer = pa.allocate_buffer(size)
        with file.decoding(), pa.FixedSizeBufferWriter(buffer) as writer:
            unpacked = self.unpacked(file)
            while missing := size - writer.tell():
                if not writer.write(_read(unpacked, min(missing, _PIECE_BYTES))):
                    raise EOFError("it ends before its last row")
        return buffer

    def _scan(self, file: File) -> Index:
        schema = pa.schema([("start", pa.int64()), ("stop", pa.int64()), *self.fields])
        batches: list[pa.RecordBatch] = []
        rows: list[tuple[Any, ...]] = []

        def end_block() -> None:
            batches.append(pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema))))
            rows.clear()

        with file.decoding():
            for record in self.records(scan := Scan(file, self.unpacked(file))):
                is_full = rows and (
                    len(rows) == _BLOCK_ROWS or record[1] - rows[0][0] > _BLOCK_BYTES
                )
                if is_full:
                    end_block()
                rows.append(record)
        end_block()
        if scan.is_compressed:
            batches = pa.Table.from_batches(batches).combine_chunks().to_batches() or batches
        header = {"checksum": scan.checksum, "compressed": scan.is_compressed, **scan.header}
        return Index.of(batches, header)


def _read(unpacked: Readable, size: int) -> bytes:
    try:
        return unpacked.read(size)
    except (OSError, ValueError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has an error of its own.
        raise OSError(error) from None


def _reads_from(batch: pa.RecordBatch) -> Read:
    data, first = memoryview(batch["data"].buffers()[2]), batch["start"][0].as_py()
    return lambda start, stop: bytes(data[start - first : stop - first])
