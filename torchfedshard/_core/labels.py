"""Reads labels from any container into one checked, flat NumPy array."""

import reprlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from torchfedshard._core.arrays import MAX_INDEX, Array, to_numpy
from torchfedshard._core.types import MapDataset, SupportsArray

Labels: TypeAlias = SupportsArray | MapDataset[object]
"""One label per sample: a list, NumPy array, tensor, or pandas, Arrow or Hugging Face column."""

_ALLOWED = "integers, whole-valued floats, bools or strings"
_MULTI_HOT_ADVICE = (
    "For multi-hot rows, use partition.multilabel_dirichlet, and pass multilabel=True to a "
    "partition's counts, skew, summary and plot"
)
_FEATURES_ADVICE = (
    "For embeddings, cluster them first, such as with scikit-learn's KMeans, and pass each "
    "sample's cluster. For class scores, pass their argmax"
)
_KINDS: tuple[tuple[str, tuple[type, ...]], ...] = (
    ("bool", (bool, np.bool_)),
    ("number", (int, float, np.integer, np.floating)),
    ("string", (str,)),
    ("bytes", (bytes,)),
)


class RowsError(ValueError):
    """A sample has several values where it should have one."""


def as_labels(labels: object, name: str = "labels") -> Array:
    """Return a contiguous array of integers, bools or strings. It may share the input's memory."""
    column = as_column(labels, name)
    if column.dtype.kind == "O":
        column = _from_objects(column.tolist(), name)
    if column.dtype.kind == "f":
        column = _from_floats(column, name)
    if column.dtype.kind not in "biuSUO":
        raise TypeError(f"{name} must be {_ALLOWED}, not {column.dtype}")
    return np.require(column, column.dtype.newbyteorder("="), ["C", "A"])


def as_column(values: object, name: str) -> Array:
    """Return a one-dimensional array. Python objects stay objects: NumPy would mix their types."""
    values = loaded(values, name)
    if hasattr(values, "__array__"):
        array = np.asarray(values)
    elif isinstance(values, Sequence) and not isinstance(values, str | bytes):
        array = np.fromiter(values, dtype=object, count=len(values))
    else:
        advice = f". {_MULTI_HOT_ADVICE}" if hasattr(values, "tocsr") else ""
        raise TypeError(
            f"{name} must be a list, array, tensor or column with one value per sample, not "
            f"{type(values).__name__}{advice}"
        )
    if array.ndim == 0:
        raise TypeError(f"{name} must have one value per sample, not be the single value {values}")
    if array.ndim > 1 and array.shape[1:] != (1,):
        raise RowsError(
            f"{name} must be one-dimensional, not of shape {array.shape}: row 0 has several "
            f"values. {_advice_on_rows(name, array)}"
        )
    array = array.reshape(-1)
    return array.astype(object) if array.dtype.kind == "T" else array


def loaded(values: Any, name: str) -> Any:
    """Fetch a lazy column or a tensor into memory, and refuse missing values."""
    if type(values).__module__.startswith("datasets.") and hasattr(values, "column_name"):
        values = values[:]  # A Hugging Face column is lazy, and slow to read row by row.
    values = to_numpy(values)
    if (row := _first_missing_row(values)) is not None:
        raise ValueError(f"{name} has no value at row {row}; fix or remove that sample")
    return values


def _advice_on_rows(name: str, rows: Array) -> str:
    is_table = rows.ndim == 2 and rows.dtype.kind in "biuf"
    if is_table and not np.isin(rows, (0, 1)).all():
        return _FEATURES_ADVICE
    if is_table and (np.count_nonzero(rows == 1, axis=1) > 1).any():
        return _MULTI_HOT_ADVICE  # An argmax would lose labels.
    return f"For one-hot rows, pass {name}.argmax(1). {_MULTI_HOT_ADVICE}"


def _first_missing_row(values: Any) -> int | None:
    """Look for the gaps that a conversion to NumPy can fill in silently."""
    if type(values).__module__.startswith("pyarrow.") and getattr(values, "null_count", 0) > 0:
        return int(np.argmax(np.asarray(values.is_null())))
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return int(np.argwhere(np.ma.getmaskarray(values))[0][0])
    return None


def _from_floats(values: Array, name: str) -> Array:
    whole = (np.floor(values) == values) & (np.abs(values) < np.float64(2.0**63))
    if not whole.all():
        row = int(whole.argmin())
        raise _bad_row(name, row, values[row].item())
    return values.astype(np.int64)


def _from_objects(items: list[Any], name: str) -> Array:
    types = set(map(type, items))
    if types <= {int}:
        return _from_ints(items, name)
    if types != {str}:
        items = _plain_values(items, name)
    if isinstance(items[0], bool):
        return np.array(items, dtype=np.bool_)
    if isinstance(items[0], int):
        return _from_ints(items, name)
    return np.array(items, dtype=object)


def _from_ints(items: list[int], name: str) -> Array:
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        signed = min(items) < 0
    low, high = (-MAX_INDEX - 1, MAX_INDEX) if signed else (0, 2**64 - 1)
    for row, item in enumerate(items):
        if not low <= item <= high:
            raise ValueError(
                f"{name} has {reprlib.repr(item)} at row {row}, so the values do not fit one "
                "64-bit integer type; pass them as strings"
            )
    return np.array(items, dtype=np.uint64)


def _plain_values(items: list[Any], name: str) -> list[Any]:
    """Unwrap each item to a bool, int, str or bytes, and check that all are of one kind."""
    values: list[Any] = []
    kind_by_type: dict[type, str | None] = {}
    first_kind = None
    for row, item in enumerate(items):
        if hasattr(item, "tolist"):
            item = item.tolist()
        if isinstance(item, list | tuple):
            if len(item) != 1:
                advice = f"For one-hot rows, pass their argmax. {_MULTI_HOT_ADVICE}"
                if any(isinstance(value, float) and not value.is_integer() for value in item):
                    advice = _FEATURES_ADVICE
                raise RowsError(
                    f"{name} must be one-dimensional, but row {row} has {len(item)} values. "
                    f"{advice}"
                )
            item = item[0]
        if type(item) not in kind_by_type:
            kind_by_type[type(item)] = next((k for k, ts in _KINDS if isinstance(item, ts)), None)
        kind = kind_by_type[type(item)]
        if kind is None or (isinstance(item, float | np.floating) and not item.is_integer()):
            raise _bad_row(name, row, item)
        first_kind = first_kind or kind
        if kind != first_kind:
            raise ValueError(
                f"{name} mixes types: row {row} is the {kind} {reprlib.repr(item)}, but row 0 is "
                f"the {first_kind} {reprlib.repr(values[0])}; convert them to one type"
            )
        values.append(int(item) if kind == "number" else bool(item) if kind == "bool" else item)
    return values


def _bad_row(name: str, row: int, value: object) -> ValueError:
    return ValueError(
        f"{name} has {reprlib.repr(value)} at row {row}, but must be {_ALLOWED}; "
        "fix or remove that sample"
    )
