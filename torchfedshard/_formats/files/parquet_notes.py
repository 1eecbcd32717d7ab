"""What a Parquet file's statistics tell about its columns, and which leaves must be scanned."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from torchfedshard._formats.files.arrow_types import Note, Path, is_number, unnested
from torchfedshard._formats.files.columns import LARGEST_EXACT_INTEGER


def num_leaves(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return num_leaves(kind.storage_type)
    return sum(num_leaves(kind.field(at).type) for at in range(kind.num_fields)) or 1


class Statistics:
    """Gathers the notes on one file's columns.

    A leaf's count of nulls includes each row in which a struct or list around the leaf is null,
    and each empty list. So a count of zero rules all of those out, but any other count tells what
    is null only for a plain number.
    """

    def __init__(self, schema: pq.ParquetSchema, groups: list[pq.RowGroupMetaData]) -> None:
        self._schema, self._groups = schema, groups
        self.notes: set[Note] = set()
        self.leaves_to_scan: set[int] = set()

    def examine(self, kind: pa.DataType, path: Path, leaf: int) -> None:
        """Look at a column of a plain type, whose first leaf has the number ``leaf``."""
        if types.is_struct(kind):
            leaves = range(leaf, leaf + num_leaves(kind))
            if not any(self._has_nulls(each) is False for each in leaves):
                self.leaves_to_scan.update(leaves)
            for field in kind:
                self.examine(field.type, (*path, field.name), leaf)
                leaf += num_leaves(field.type)
            return
        inner, ndim = unnested(kind)
        if types.is_null(kind):
            self.notes.add((path, "null"))
        elif (is_number(inner) or types.is_null(inner)) and not types.is_floating(kind):
            has_nulls = self._has_nulls(leaf)
            may_be_jagged = ndim > 1 and types.is_large_list(kind)
            if ndim == 0 and has_nulls:
                self.notes.add((path, "null"))
            elif has_nulls is not False or may_be_jagged:
                self.leaves_to_scan.add(leaf)
            if inner in (pa.int64(), pa.uint64()) and self._has_large_integers(leaf):
                self.notes.add((path, "large"))

    def _has_nulls(self, leaf: int) -> bool | None:
        """Return ``None`` if the statistics do not tell."""
        if self._schema.column(leaf).max_definition_level == 0:
            return False
        counts = {it.null_count if it and it.has_null_count else None for it in self._of(leaf)}
        if any(counts):
            return True
        return None if None in counts else False

    def _has_large_integers(self, leaf: int) -> bool:
        return any(
            max(-each.min, each.max) > LARGEST_EXACT_INTEGER
            for each in self._of(leaf)
            if each and each.has_min_max and isinstance(each.max, int)
        )

    def _of(self, leaf: int) -> Iterator[pq.Statistics | None]:
        return (group.column(leaf).statistics for group in self._groups if group.num_rows)
