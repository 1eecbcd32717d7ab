"""Decodes chosen columns of one Parquet row group, within the limit on a block's bytes.

Parquet stores each *leaf* of a nested column apart: a struct of two numbers has two leaves.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from torchfedshard._formats.files import limits
from torchfedshard._formats.files.file import File

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT96": 12}
_REPEATED_TEXT_BYTES = 64
"""Text that the file stores in fewer bytes for each value is short or repeats."""
_PIECE_ROWS = 8192
_COLUMNS_AT_ONCE = 64
"""Arrow keeps a decoder for each column, and more would not stay in the processor's cache."""


def read_row_group(
    file: File,
    metadata: pq.FileMetaData,
    columns: list[Sequence[int]],
    convert: Callable[[pa.RecordBatch], pa.RecordBatch],
) -> dict[str, pa.Array]:
    """Return some columns of the only row group of ``metadata``, after ``convert``.

    ``columns`` has the leaves of each. A footer does not say how long text is once decoded. So text
    that repeats stays a dictionary, and other text is decoded in pieces until it exceeds the limit.
    """
    group = metadata.row_group(0)
    chunks = {leaf: group.column(leaf) for leaf in sorted(chain.from_iterable(columns))}
    checked_bytes(file, chunks.values())
    texts = [leaf for leaf, chunk in chunks.items() if chunk.physical_type == "BYTE_ARRAY"]
    repeated = [leaf for leaf in texts if _stays_a_dictionary(chunks[leaf])]
    piece_rows = _PIECE_ROWS if len(repeated) < len(texts) else group.num_rows
    arrays: dict[str, pa.Array] = {}
    num_bytes = 0
    with file.open_for_arrow(_spans(chunks.values())) as source:
        reader = pq.ParquetReader()
        reader.open(
            source,
            metadata=metadata,
            read_dictionary=repeated,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        for first in range(0, len(columns), _COLUMNS_AT_ONCE):
            leaves = list(chain.from_iterable(columns[first : first + _COLUMNS_AT_ONCE]))
            pieces = []
            for piece in reader.iter_batches(piece_rows, [0], leaves, use_threads=False):
                piece.validate(full=True)
                pieces.append(piece := convert(piece))
                num_bytes += piece.get_total_buffer_size()
                _check_bytes(file, num_bytes)
            arrays |= _joined(pieces, group.num_rows)
    return arrays


def _joined(pieces: list[pa.RecordBatch], wanted_rows: int) -> dict[str, pa.Array]:
    if (num_rows := sum(map(len, pieces))) != wanted_rows:
        raise pa.ArrowInvalid(f"a row group has {num_rows} of its {wanted_rows} rows")
    whole = pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces)
    return dict(zip(whole.schema.names, whole.columns, strict=True))


def checked_bytes(file: File, chunks: Collection[pq.ColumnChunkMetaData]) -> int:
    """Return about what these take once decoded, which runs of equal numbers hide."""
    size = sum(
        max(each.total_uncompressed_size, each.num_values * _VALUE_BYTES.get(each.physical_type, 8))
        for each in chunks
    )
    _check_bytes(file, size)
    return size


def _check_bytes(file: File, size: int) -> None:
    remedy = "write it with a smaller row_group_size, or read fewer columns"
    limits.check_size(size, limits.MAX_BLOCK_BYTES, f"a row group of {file.name}", remedy)


def _stays_a_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    encodings = chunk.encodings
    return (
        chunk.total_uncompressed_size < _REPEATED_TEXT_BYTES * chunk.num_values
        and any("DICTIONARY" in each for each in encodings)
        and not any("DELTA" in each for each in encodings)  # Arrow cannot add those to one.
    )


def _spans(chunks: Collection[pq.ColumnChunkMetaData]) -> Iterator[tuple[int, int]]:
    """Yield the bytes to ask for. A gap is fetched too if it is small beside what it joins."""
    slack = sum(chunk.total_compressed_size for chunk in chunks) // (10 * max(1, len(chunks)))
    first = last = 0
    for chunk in chunks:
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        if not 0 <= start - last <= slack or not last:
            if last:
                yield first, last
            first = start
        last = start + chunk.total_compressed_size
    if last:
        yield first, last
