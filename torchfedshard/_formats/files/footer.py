"""A Parquet file's footer: whole, or cut down to one row group."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng import zlib_ng

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._formats.files.file import File
from torchfedshard._formats.files.index import Index, Indexes

_HEAD_BYTES, _TAIL_BYTES = 4 << 10, 64 << 10
_MAGIC = b"PAR1"
_END_BYTES = 8
"""A footer ends in its own length and the magic bytes."""
_LIST_OF_ONE_STRUCT = b"\x1c"
"""The header of such a list in Thrift's compact protocol."""


class Footer(NamedTuple):
    """Where the parts of a footer lie.

    Parsing a whole footer for each block would take longer the more row groups the file has, and
    keeping all footers parsed would take too much memory.
    """

    size: int
    offsets: IntArray
    """Where the list of row groups starts, where each row group starts, and where the last ends."""

    def of_group(self, number: int, file: File, indexes: Indexes) -> pq.FileMetaData:
        """Return the metadata that the file would have if this were its only row group."""
        start, stop = self.offsets[1 + number : 3 + number].tolist()
        spans = [(0, self.offsets[0]), (start, stop), (self.offsets[-1], self.size - _END_BYTES)]
        if file.store.is_local:
            with file.open_for_arrow() as source:
                first = file.size - self.size
                before, group, after = (source.read_at(b - a, first + a) for a, b in spans)
        else:
            stored = _bytes_in(indexes.get(file, _fetch))
            before, group, after = (stored[a:b].to_pybytes() for a, b in spans)
        footer = before + _LIST_OF_ONE_STRUCT + group + after
        return _parsed(footer + len(footer).to_bytes(4, "little") + _MAGIC)


def read_footer(file: File, indexes: Indexes) -> tuple[pq.FileMetaData, Footer, int]:
    """Return all the file's metadata, where its parts lie, and the file's checksum."""
    index = _fetch(file) if file.store.is_local else indexes.get(file, _fetch)
    stored = _bytes_in(index)
    metadata = _parsed(stored)
    try:
        offsets = _native.find_row_groups(np.frombuffer(stored, np.uint8))
    except ValueError as error:
        raise pa.ArrowInvalid(str(error)) from None
    if len(offsets) != metadata.num_row_groups + 2:
        raise pa.ArrowInvalid("its footer lists the row groups twice")
    return metadata, Footer(len(stored), offsets), index.header["checksum"]


def _parsed(footer: bytes | pa.Buffer) -> pq.FileMetaData:
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(footer))
    return reader.metadata


def _bytes_in(index: Index) -> pa.Buffer:
    return index.batch(0)["footer"][0].as_buffer()


def _fetch(file: File) -> Index:
    footer = file.read(max(0, file.size - _TAIL_BYTES), file.size) if file.size else b""
    size = int.from_bytes(footer[-8:-4], "little") + _END_BYTES
    if not footer.endswith(_MAGIC) or size > file.size:
        raise ValueError(f"{file.name} is truncated, encrypted or not Parquet: it has no footer")
    footer = footer[-size:] if size <= len(footer) else file.read(file.size - size, file.size)
    # The same rows in another order can have the same footer.
    checksum = zlib_ng.crc32(file.read(0, min(_HEAD_BYTES, file.size)) + footer)
    batch = pa.record_batch({"footer": pa.array([footer], pa.large_binary())})
    return Index.of([batch], {"checksum": checksum})
