"""Parquet files. A block is a row group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyarrow import types

from torchfedshard._formats.files.arrow_types import (
    Note,
    column_type,
    columns_within,
    common_type,
    notes_on,
    plain_type,
    unnested,
)
from torchfedshard._formats.files.columns import ColumnType, Numbers, Objects, Struct, inexact_error
from torchfedshard._formats.files.file import File
from torchfedshard._formats.files.file_set import Block, FileSet, FileSummary
from torchfedshard._formats.files.footer import Footer, read_footer
from torchfedshard._formats.files.index import Index
from torchfedshard._formats.files.parquet_notes import Statistics, num_leaves
from torchfedshard._formats.files.row_groups import checked_bytes, read_row_group
from torchfedshard._formats.files.values import Values


@dataclass
class _ParquetSummary(FileSummary):
    footer: Footer
    kinds: dict[str, pa.DataType]
    """The plain type of each chosen column that the file or its folders have."""
    leaves: dict[str, range]
    """The leaves of each chosen column that the file stores."""
    notes: set[Note]


class ParquetFiles(FileSet[_ParquetSummary]):
    is_columnar = True

    def summarise(self, file: File) -> _ParquetSummary:
        chosen = None if self.chosen is None else set(self.chosen)
        with file.decoding():
            metadata, footer, checksum = read_footer(file, self.indexes)
            stored = metadata.schema.to_arrow_schema()
            if len(set(stored.names)) < len(stored.names):
                raise ValueError(f"{file.name} has several columns of one name; rename them")
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            statistics = Statistics(metadata.schema, groups)
            kinds = {name: pa.scalar(value).type for name, value in file.folder_columns.items()}
            leaves, first = {}, 0
            for name, kind in zip(stored.names, stored.types, strict=True):
                own = range(first, first := first + num_leaves(kind))
                if chosen is None or name in chosen:
                    kinds[name], leaves[name] = kind, own
                    statistics.examine(plain_type(kind), (name,), own.start)
            all_leaves = [leaf for own in leaves.values() for leaf in own]
            num_bytes = sum(checked_bytes(file, list(map(it.column, all_leaves))) for it in groups)

        sizes, notes = [group.num_rows for group in groups], statistics.notes
        if (unclear := sorted(statistics.leaves_to_scan)) and any(sizes):
            index = self.indexes.get(file, partial(self._scan, footer, sizes, unclear), unclear)
            notes.update((tuple(path), note) for path, note in index.header["notes"])
        notes.update(((name,), "null") for name, kind in kinds.items() if types.is_null(kind))
        kinds = {name: plain_type(kind) for name, kind in kinds.items()}
        return _ParquetSummary(
            sizes, num_bytes, stored.names, checksum, footer, kinds, leaves, notes
        )

    def find_types(self, files: list[tuple[File, _ParquetSummary]], names: list[str]) -> Struct:
        kinds: dict[str, dict[pa.DataType, str]] = defaultdict(dict)
        layouts: dict[tuple[object, ...], dict[str, range]] = {}
        self._places: dict[File, tuple[Footer, dict[str, range]]] = {}
        for file, summary in files:
            for name, kind in summary.kinds.items():
                kinds[name].setdefault(kind, file.name)
            # Files of one schema share their leaves, since there may be many files and columns.
            leaves = layouts.setdefault(tuple(summary.leaves.items()), summary.leaves)
            self._places[file] = summary.footer, leaves
        self._kinds = {name: common_type(name, kinds[name]) for name in names}

        notes: set[Note] = set()
        for file, summary in files:
            notes |= summary.notes
            for name, common in self._kinds.items():
                if (kind := summary.kinds.get(name, pa.null())) != common:
                    notes |= _notes_on_widening(name, kind, common, summary.notes, file)
        return Struct({name: column_type(self._kinds[name], (name,), notes) for name in names})

    def load(self, block: int) -> pa.RecordBatch:
        file, number = self.locate(block)
        footer, stored = self._places[file]
        names = list(self.row_type.fields)
        leaves: list[Sequence[int]] = [stored[name] for name in names if name in stored]
        columns = {}
        if leaves:
            with file.decoding():
                metadata = footer.of_group(number, file, self.indexes)
                columns = read_row_group(file, metadata, leaves, partial(self._widened, file))
        for name in names:
            if name not in columns:
                value = pa.scalar(file.folder_columns.get(name)).cast(self._kinds[name])
                columns[name] = pa.repeat(value, self.sizes[block])
        return pa.record_batch(columns)

    def open(self, block: int, batch: pa.RecordBatch) -> Block:
        values = Values(batch.to_struct_array(), self.row_type, self.as_tensor)
        return Block(lambda rows: list(map(values.get, rows)), values)

    def _widened(self, file: File, piece: pa.RecordBatch) -> pa.RecordBatch:
        """Give each column its type in the whole dataset."""
        columns = {}
        for name, array in zip(piece.schema.names, piece.columns, strict=True):
            kind, common = array.type, self._kinds[name]
            if array.null_count and not _may_be_null(self.row_type.fields[name]):
                raise pa.ArrowInvalid(f"{name!r} has nulls, although its statistics count none")
            if kind == common:
                columns[name] = array
            elif plain_type(kind) == common:
                columns[name] = array.cast(plain_type(kind, keep_dictionaries=True))
            else:
                try:
                    columns[name] = array.cast(plain_type(kind)).cast(common)
                except pa.ArrowException as error:
                    raise ValueError(
                        f"the column {name!r} is {kind} in {file.name}, and does not fit {common}, "
                        f"which the other files need ({error}); write it with one type, or leave "
                        "it out with columns=[...]"
                    ) from None
        return pa.record_batch(columns)

    def _scan(self, footer: Footer, sizes: list[int], leaves: list[int], file: File) -> Index:
        notes: set[Note] = set()

        def plain(piece: pa.RecordBatch) -> pa.RecordBatch:
            fields = [(it.name, plain_type(it.type, keep_dictionaries=True)) for it in piece.schema]
            return piece.cast(pa.schema(fields))

        with file.decoding():
            for number in (number for number, size in enumerate(sizes) if size):
                metadata = footer.of_group(number, file, self.indexes)
                for name, array in read_row_group(file, metadata, [leaves], plain).items():
                    notes.update(notes_on(array, (name,)))
        return Index.of([], {"notes": sorted(notes)})


def _may_be_null(column: ColumnType) -> bool:
    if isinstance(column, Numbers) and column.ndim == 0 and column.dtype.kind == "f":
        return True
    return isinstance(column, Objects) or column.optional


def _notes_on_widening(
    name: str, kind: pa.DataType, common: pa.DataType, notes: set[Note], file: File
) -> set[Note]:
    """Return the nulls that a file's column gains with the common type. Refuse to lose digits."""
    own = dict(columns_within(kind, (name,)))
    gained: set[Note] = set()
    for path, wider in columns_within(common, (name,)):
        if path not in own or types.is_null(own[path]):
            gained.add((path, "null"))
        elif (path, "large") in notes and types.is_floating(unnested(wider)[0]):
            raise inexact_error(path, file.name)
        elif (path, "hole") in notes and unnested(wider)[1] > unnested(own[path])[1]:
            gained.add((path, "irregular"))  # Its nulls stand where other files have lists.
    return gained
