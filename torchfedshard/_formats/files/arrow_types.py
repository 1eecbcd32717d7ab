"""From the Arrow types of several files to one type for each column."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyarrow import types

from torchfedshard._formats.files.columns import ColumnType, Numbers, Objects, Struct

Path = tuple[str, ...]
"""A column's name, and the names of the fields that lead into it."""
Note = tuple[Path, str]
"""What the type of a column does not tell, but its rows do.

It is "null" if the column is null in some row, "irregular" if a row's nested lists cannot be a
tensor, "hole" if a list has a null for a number, and "large" if a float cannot hold every integer.
"""


@lru_cache(1024)
def plain_type(kind: pa.DataType, keep_dictionaries: bool = False) -> pa.DataType:
    """Return one type for all the ways in which writers store the same values."""

    def plain(inner: pa.DataType) -> pa.DataType:
        return plain_type(inner, keep_dictionaries)

    if isinstance(kind, pa.FixedShapeTensorType) and is_number(kind.value_type):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if types.is_dictionary(kind):
        values = plain(kind.value_type)
        is_text = values in (pa.large_string(), pa.large_binary())
        return pa.dictionary(kind.index_type, values) if keep_dictionaries and is_text else values
    if types.is_map(kind):
        return pa.map_(plain(kind.key_type), plain(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.large_list(plain(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if types.is_binary(kind) or types.is_binary_view(kind) else kind


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def unnested(kind: pa.DataType) -> tuple[pa.DataType, int]:
    """Return the type within a plain type's lists, and the number of dimensions around it."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.value_type, len(kind.shape)
    ndim = 0
    while types.is_large_list(kind):
        kind, ndim = kind.value_type, ndim + 1
    return kind, ndim


def columns_within(kind: pa.DataType, path: Path) -> Iterator[tuple[Path, pa.DataType]]:
    """Yield this column, and each field of it if it is a struct, and so on."""
    yield path, kind
    if types.is_struct(kind):
        for field in kind:
            yield from columns_within(field.type, (*path, field.name))


def common_type(name: str, kinds: dict[pa.DataType, str]) -> pa.DataType:
    """Return a type that holds the column's values in all files. ``kinds`` names a file of each."""
    (common, model), *others = kinds.items()
    for kind, file in others:
        schemas = [pa.schema([(name, common)]), pa.schema([(name, kind)])]
        try:
            wider = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        except pa.ArrowException:
            raise ValueError(
                f"the column {name!r} is {common} in {model}, but {kind} in {file}; write it with "
                "one type, or leave it out with columns=[...]"
            ) from None
        common, model = wider, model if wider == common else file
    return common


def column_type(kind: pa.DataType, path: Path, notes: set[Note]) -> ColumnType:
    """Return the type of a column that has this plain Arrow type."""
    optional = (path, "null") in notes
    if types.is_struct(kind):
        fields = {it.name: column_type(it.type, (*path, it.name), notes) for it in kind}
        return Struct(fields, optional)
    inner, ndim = unnested(kind)
    if is_number(inner) and (path, "irregular") not in notes:
        dtype = np.dtype(inner.to_pandas_dtype())
        if dtype.kind == "f":
            return Numbers(dtype, ndim, optional and ndim > 0)
        if (path, "hole") not in notes:
            return Numbers(dtype, ndim, optional)
    return Objects(frozenset([list] if types.is_nested(kind) or ndim else []))


def notes_on(array: pa.Array, path: Path) -> Iterator[Note]:
    """Yield what these rows of a column of a plain type tell, apart from "large"."""
    if array.null_count:
        yield path, "null"
    if types.is_struct(array.type):
        for name, field in zip(array.type.names, array.flatten(), strict=True):
            yield from notes_on(field, (*path, name))
    elif isinstance(array.type, pa.FixedShapeTensorType):
        if array.storage.flatten().null_count:
            yield path, "hole"
    elif types.is_large_list(array.type):
        rows = np.arange(len(array))  # The row that each list of this depth belongs to.
        while types.is_large_list((items := array.flatten()).type):
            rows = rows[array.value_parent_indices().to_numpy()]
            lengths = items.value_lengths().to_numpy(zero_copy_only=False)
            if items.null_count or ((np.diff(lengths) != 0) & (np.diff(rows) == 0)).any():
                yield path, "irregular"
                return
            array = items
        if items.null_count:
            yield path, "hole"
