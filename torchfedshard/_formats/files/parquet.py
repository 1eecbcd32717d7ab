"""Parquet files. A block is a row group, and the index is the footer."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng import zlib_ng

from torchfedshard._formats.files.index import Index, index_of
from torchfedshard._formats.files.limits import MAX_BLOCK_BYTES, check_size
from torchfedshard._formats.files.source import Block, Source, Summary
from torchfedshard._formats.files.storage import File, Stream
from torchfedshard._formats.files.values import getter_of, is_text, plain_type, row_getter, table_of

_HEAD_BYTES, _TAIL_BYTES = 4 << 10, 64 << 10
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


class ParquetSource(Source):
    def __init__(self, files: list[File], columns: list[str] | None, cache_dir: Path) -> None:
        self._schemas: dict[tuple[Any, ...], set[str]] = {}
        """Each distinct schema, with the names of its files."""
        super().__init__(files, columns, cache_dir)

    def summarise(self, file: File) -> Summary:
        with file.decoding():
            footer, checksum = _footer(file, self.cache_dir)
            stored = footer.schema.to_arrow_schema()
            groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
            num_bytes = sum(_checked_bytes(file, self._chunks(group)) for group in groups)
        if len(set(stored.names)) < len(stored.names):
            raise ValueError(f"{file.name} has several columns of one name; rename them")
        types = {name: pa.scalar(value).type for name, value in file.folder_columns.items()}
        types |= zip(stored.names, stored.types, strict=True)
        schema = tuple((name, plain_type(kind)) for name, kind in types.items())
        self._schemas.setdefault(schema, set()).add(file.name)
        return Summary([group.num_rows for group in groups], num_bytes, stored.names, checksum)

    def _choose(self, columns: list[str] | None) -> None:
        super()._choose(columns)
        schemas = sorted((min(names), dict(schema)) for schema, names in self._schemas.items())
        self._schema = pa.schema([_common_field(name, schemas) for name in columns or self.names])

    def load(self, block: int) -> pa.RecordBatch:
        file, number = self.locate(block)
        with file.decoding():
            footer, _ = _footer(file, self.cache_dir)
            chunks = self._chunks(footer.row_group(number))
            _checked_bytes(file, chunks)
            reader = pq.ParquetFile(
                pa.PythonFile(Stream(file, list(_spans(chunks))), "r"),
                metadata=footer,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            table = reader.read_row_group(number, self._schema.names, use_threads=False)
            size, columns = self.sizes[block], []
            if table.num_rows != size:
                raise pa.ArrowInvalid(f"a row group has {table.num_rows} of its {size} rows")
            for field in self._schema:
                if field.name in table.column_names:
                    parts = table[field.name].cast(field.type)
                    columns.append(
                        parts.chunk(0) if parts.num_chunks == 1 else parts.combine_chunks()
                    )
                else:
                    value = pa.scalar(file.folder_columns[field.name], field.type)
                    columns.append(pa.repeat(value, size))
            batch = pa.record_batch(columns, schema=self._schema)
            batch.validate(full=True)
            return batch

    def open(self, block: int, batch: pa.RecordBatch) -> Block:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        tables: dict[str, Any] = {name: table_of(column) for name, column in columns.items()}
        getters = {
            name: getter_of(columns[name]) if table is None else row_getter(table)
            for name, table in tables.items()
        }
        tables |= {name: getters[name] for name, column in columns.items() if is_text(column)}
        return Block(
            lambda rows: [{name: get(row) for name, get in getters.items()} for row in rows],
            None if any(table is None for table in tables.values()) else tables,
        )

    def _chunks(self, group: pq.RowGroupMetaData) -> list[pq.ColumnChunkMetaData]:
        """Return the parts of a row group that hold the chosen columns."""
        chunks = list(map(group.column, range(group.num_columns)))
        if self.chosen is None:
            return chunks
        starts = tuple(f"{name}." for name in self.chosen)
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts)]


def _common_field(name: str, schemas: list[tuple[str, dict[str, pa.DataType]]]) -> pa.Field:
    """Return a column's type in all files. A file in which it is all null agrees with any."""
    common, model = pa.field(name, pa.null()), ""
    for file, types in schemas:
        if name not in types:
            raise ValueError(f"{file} has no column {name!r}; leave it out with columns=[...]")
        try:
            wider = pa.unify_schemas([pa.schema([common]), pa.schema([(name, types[name])])])[0]
        except pa.ArrowException:
            raise ValueError(
                f"the column {name!r} is {common.type} in {model}, but {types[name]} in {file}; "
                "write it with one type, or leave it out with columns=[...]"
            ) from None
        common, model = wider, model if wider == common else file
    return common


def _checked_bytes(file: File, chunks: list[pq.ColumnChunkMetaData]) -> int:
    """Return about what these take once decoded, which runs of equal numbers hide."""
    size = sum(
        max(each.total_uncompressed_size, each.num_values * _VALUE_BYTES.get(each.physical_type, 8))
        for each in chunks
    )
    remedy = "write it with a smaller row_group_size, or read fewer columns"
    check_size(size, MAX_BLOCK_BYTES, f"a row group of {file.name}", remedy)
    return size


def _spans(chunks: list[pq.ColumnChunkMetaData]) -> Iterator[tuple[int, int]]:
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


@lru_cache(32)
def _footer(file: File, cache_dir: Path) -> tuple[pq.FileMetaData, int]:
    index = _scan(file) if file.store.is_local else index_of(file, _scan, cache_dir)
    return pq.read_metadata(
        pa.BufferReader(index.batch(0)["footer"][0].as_buffer())
    ), index.checksum


def _scan(file: File) -> Index:
    footer = file.read(max(0, file.size - _TAIL_BYTES), file.size) if file.size else b""
    size = int.from_bytes(footer[-8:-4], "little") + 8
    if not footer.endswith(b"PAR1") or size > file.size:
        raise ValueError(f"{file.name} is truncated, encrypted or not Parquet: it has no footer")
    footer = footer[-size:] if size <= len(footer) else file.read(file.size - size, file.size)
    # The same rows in another order can have the same footer.
    checksum = zlib_ng.crc32(file.read(0, min(_HEAD_BYTES, file.size)) + footer)
    batch = pa.record_batch({"footer": pa.array([footer], pa.large_binary())})
    return Index(1, [batch].__getitem__, [], checksum)
