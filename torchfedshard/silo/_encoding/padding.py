"""Zeroes the padding bytes in NumPy elements, which could leak leftover memory to other ranks."""

import functools
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.types import DType

_X87_MANTISSA_BITS, _X87_BYTES = 63, 10


def without_padding(data: Array, dtype: DType) -> Array:
    """Return the flat bytes of elements of ``dtype``, with zeros in place of any padding."""
    if (dtype.names is None and dtype.char not in "gG") or _mask(dtype).all():
        return data
    cleared: Array = data.reshape(-1, dtype.itemsize) & _mask(dtype)
    return cleared.reshape(-1)


def in_field_order(array: Any) -> Any:
    """Return ``array``, or a packed copy if its fields overlap or are out of order in memory.

    ``table[["b", "a"]]`` gives such an array. NumPy cannot describe its dtype, so the receiver
    could not rebuild it.
    """
    if isinstance(array, np.ndarray) and array.dtype.names:
        try:
            array.dtype.descr  # noqa: B018
        except ValueError:
            return array.astype(_packed(array.dtype))
    return array


@functools.lru_cache(maxsize=128)
def _mask(dtype: DType) -> Array:
    """Return 255 for each byte of an element that holds a value, and 0 for the others."""
    if dtype.subdtype:
        return np.tile(_mask(dtype.base), int(np.prod(dtype.shape)))
    if dtype.kind == "V" and dtype.fields is not None:
        mask = np.zeros(dtype.itemsize, np.uint8)
        for field, offset, *_ in dtype.fields.values():
            mask[offset : offset + field.itemsize] |= _mask(field)
        return mask
    mask = np.full(dtype.itemsize, 255, np.uint8)
    # On x86, a long double fills only ten of its bytes.
    if dtype.char in "gG" and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS:
        numbers = mask.reshape(-1, np.dtype(np.longdouble).itemsize)
        (numbers if dtype.isnative else numbers[:, ::-1])[:, _X87_BYTES:] = 0
    return mask


def _packed(dtype: np.dtype[Any]) -> DType:
    if dtype.subdtype:
        return np.dtype((_packed(dtype.base), dtype.shape))
    if dtype.names is None:
        return dtype
    return np.dtype([(name, _packed(dtype[name])) for name in dtype.names])
