"""Checks the arrays of an ``ArrayDataset``, so that each can be read by row without loss."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchfedshard._core.arrays import Array
from torchfedshard.datasets._arrays.tree import is_text, rebuilt

_EXACT_INTEGERS = 2.0**53  # Beyond this, float64 no longer tells neighbouring integers apart.


def exact_array(values: object, name: str) -> Array:
    """Like ``np.asarray``, but raise if floats or missing values make it round a large integer."""
    array = np.asarray(values)
    was_float = getattr(getattr(values, "dtype", None), "kind", None) == "f"
    if was_float or array.dtype != np.float64:
        return array
    if not (is_large := np.isfinite(array) & (np.abs(array) >= _EXACT_INTEGERS)).any():
        return array
    originals = np.asarray(_unrounded(values), dtype=object)
    for original, rounded in zip(originals[is_large], array[is_large], strict=True):
        if int(original) != int(rounded):
            raise ValueError(
                f"{name} has the integer {original} beside floats or missing values, and one array "
                f"would round it to {int(rounded)}; keep the integers in an array of their own, as "
                "ArrayDataset(dict(frame)) does, or convert them to floats yourself"
            )
    return array


def _unrounded(values: Any) -> Any:
    """Return a table's exact values. Converting the table straight to NumPy would round them."""
    library = type(values).__module__.partition(".")[0]
    if library == "pandas":
        return values.astype(object)
    if library == "polars":
        return values.rows() if hasattr(values, "rows") else values.to_list()
    if library == "pyarrow" and hasattr(values, "columns"):
        return list(zip(*map(_unrounded, values.columns), strict=True))
    return values.to_pylist() if library == "pyarrow" else values


def as_columns(data: object, name: str = "data") -> Any:
    """Return ``data`` with plain containers, and each column as a tensor or an array."""
    if isinstance(data, tuple | Mapping):
        if len(data) == 0:
            raise ValueError(f"{name} is empty; it must hold at least one array")
        keys = data if isinstance(data, Mapping) else range(len(data))
        return rebuilt(data, [as_columns(data[key], f"{name}[{key!r}]") for key in keys])
    if isinstance(data, list):
        data = _from_list(data, name)
    if _is_sparse(data):
        raise TypeError(
            f"{name} is sparse or nested, so its rows cannot be gathered; make it dense with "
            ".to_dense(), .toarray() or .to_padded_tensor(0)"
        )
    if not hasattr(data, "__array__"):
        raise TypeError(
            f"{name} must be an array, or a tuple or dict of arrays, not {reprlib.repr(data)}"
        )
    # The arrays of h5py, Zarr, Dask and netCDF4 lie on disk, and say how they are chunked there.
    if hasattr(data, "shape") and any(hasattr(type(data), it) for it in ("chunks", "chunking")):
        raise TypeError(
            f"{name} lies on disk, and would be copied into memory whole. If you mean that, pass "
            "np.asarray(...) of it; to read by batch, save it as .npy and pass np.load(path, "
            'mmap_mode="r")'
        )
    column = data if isinstance(data, torch.Tensor | np.ndarray) else exact_array(data, name)
    if column.ndim == 0:
        raise ValueError(f"{name} must have one row per sample, not be the single value {column}")
    if isinstance(column, np.ndarray):
        _check_elements(column, name)
    return column


def _is_sparse(data: object) -> bool:
    if isinstance(data, torch.Tensor):
        return data.layout != torch.strided or data.is_nested
    return type(data).__module__.startswith("scipy.sparse")


def _from_list(values: list[object], name: str) -> Array:
    if values and getattr(values[0], "ndim", 0) > 0:
        raise TypeError(
            f"{name} is a list of arrays; pass a tuple if they are columns, or stack them if they "
            "are samples"
        )
    try:
        array = np.array(values, dtype=object if is_text(values) else None)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; pad them to one length") from error
    return exact_array(values, name) if array.dtype.kind == "f" else array


def _check_elements(column: Array, name: str) -> None:
    if np.ma.is_masked(column):
        raise ValueError(f"{name} has masked values; fill them with .filled(...)")
    kind = column.dtype.kind
    if kind in "biufc":
        if column.itemsize > (16 if kind == "c" else 8):
            raise TypeError(f"{name} is {column.dtype}, which torch lacks; convert it with .astype")
        return
    text = kind in "SUT" or (kind == "O" and all(isinstance(item, str | bytes) for item in column))
    if not text or column.ndim != 1:
        raise TypeError(
            f"{name} must hold numbers, or one string per sample, not {column.dtype} of shape "
            f"{column.shape}; convert it with .astype(...), and pad rows of different lengths"
        )
