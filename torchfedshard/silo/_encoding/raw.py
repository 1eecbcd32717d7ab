"""Tensors and arrays as plain bytes, and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.lib import format as npy

from torchfedshard._core.arrays import Array
from torchfedshard._core.types import DType
from torchfedshard.silo._encoding.padding import without_padding

Piece: TypeAlias = bytes | bytearray | Array
"""Consecutive bytes of a stream. An array is flat and of uint8."""

TensorOrArray: TypeAlias = torch.Tensor | Array

PIECE_BYTES = 2**18
"""The most that is copied at once to make a piece. It fits the processor's cache."""

_TORCH_DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}


class ArraySpec(NamedTuple):
    """All that is needed, beside its bytes, to rebuild a tensor or an array."""

    dtype: "torch.dtype | DType"
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: TensorOrArray) -> "ArraySpec":
        """Return the array's spec, or raise ``TypeError`` if its bytes would not restore it."""
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_nested or array.is_quantized:
                raise TypeError("a sparse, nested or quantized tensor")
            if array.is_meta:
                raise TypeError("a tensor without data")
        elif array.dtype.hasobject or array.itemsize == 0:
            raise TypeError(f"an array of {array.dtype}")
        return cls(array.dtype, tuple(array.shape))

    @classmethod
    def from_json(cls, dtype: object, shape: Sequence[int]) -> "ArraySpec":
        if isinstance(dtype, str) and dtype in _TORCH_DTYPES:
            return cls(_TORCH_DTYPES[dtype], as_shape(shape))
        parsed = npy.descr_to_dtype(_as_descr(dtype))
        if parsed.hasobject or parsed.itemsize == 0:
            raise ValueError(f"{parsed} is not a dtype of plain bytes")
        return cls(parsed, as_shape(shape))

    def to_json(self) -> list[object]:
        if isinstance(self.dtype, torch.dtype):
            return [str(self.dtype), list(self.shape)]
        return [npy.dtype_to_descr(self.dtype), list(self.shape)]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def holding(self, data: Array) -> TensorOrArray:
        """Return a tensor or array that views ``data``, which must be contiguous and writable."""
        if not isinstance(self.dtype, torch.dtype):
            return np.ndarray(self.shape, self.dtype, data)
        if data.size == 0:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return torch.from_numpy(data.reshape(-1)).view(self.dtype).view(self.shape)


def as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("a shape is not a short list of sizes")
    return tuple(shape)


def bytes_of(array: TensorOrArray) -> Array:
    """Return the elements in C order as flat bytes, with any padding zeroed. It may be a view."""
    if not isinstance(array, torch.Tensor):
        return without_padding(np.ascontiguousarray(array).reshape(-1).view(np.uint8), array.dtype)
    dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # `reshape` would keep the stride of a single element, and torch gives a byte view only of a
    # tensor whose stride is 1.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def pieces_of(array: TensorOrArray) -> Iterator[Array]:
    """Yield ``bytes_of(array)`` in pieces, so that a strided or GPU array is not copied whole."""
    if array.nbytes <= PIECE_BYTES or array.ndim == 0:
        yield bytes_of(array)
    elif (step := PIECE_BYTES // (array.nbytes // len(array))) == 0:
        for at in range(len(array)):
            yield from pieces_of(array[at, ...])
    else:
        for start in range(0, len(array), step):
            yield bytes_of(array[start : start + step])


def _as_descr(dtype: Any) -> Any:
    """Restore the tuples in NumPy's description of a dtype, which JSON has made lists."""
    if isinstance(dtype, str):
        return dtype
    return [
        (name if isinstance(name, str) else tuple(name), _as_descr(kind), *map(tuple, shape))
        for name, kind, *shape in dtype
    ]
