"""Reads the IDX format of MNIST and its relatives."""

import io
import math
import struct
from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.files import PathLike, as_path
from torchfedshard._core.types import DType
from torchfedshard._formats.gzip import open_decompressed

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_RANK = 32  # NumPy 1's limit.
_MAX_BYTES = 16 * 2**30
_BLOCK_BYTES = 2**22


def is_idx(head: bytes) -> bool:
    """Tell whether a file that starts with these bytes, once decompressed, is IDX."""
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _TYPES and head[3] <= _MAX_RANK


def read_idx_shape(path: Path) -> tuple[int, ...]:
    """Return the shape that the file claims, without reading its data."""
    with open_decompressed(path) as file:
        return _read_header(file, path)[1]


def read_idx(path: PathLike) -> Array:
    """Return the array in an IDX file, gzipped or not: writable, and in native byte order."""
    path = as_path(path)
    with open_decompressed(path) as file:
        dtype, shape = _read_header(file, path)
        claimed = math.prod(shape) * dtype.itemsize
        data = bytearray()  # It grows with what is really there, never with what is claimed.
        while len(data) <= claimed and (block := file.read(_BLOCK_BYTES)):
            data += block
    if len(data) < claimed:
        raise ValueError(
            f"{path} is truncated: the shape {shape} needs {claimed:,} bytes, not {len(data):,}"
        )
    if len(data) > claimed:
        raise ValueError(f"{path} is damaged: it has more bytes than the shape {shape} needs")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_header(file: io.BufferedIOBase, path: Path) -> tuple[DType, tuple[int, ...]]:
    head = file.read(4)
    if not is_idx(head):
        raise ValueError(f"{path} is not an IDX file: it starts with {head!r}")
    dtype, rank = np.dtype(_TYPES[head[2]]), head[3]
    lengths = file.read(4 * rank)
    if len(lengths) < 4 * rank:
        raise ValueError(f"{path} is truncated: it ends within its header")
    shape = struct.unpack(f">{rank}I", lengths)
    if math.prod(filter(None, shape)) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(
            f"{path} claims the shape {shape}, above the limit of {_MAX_BYTES >> 30} GiB for IDX; "
            "it is probably damaged"
        )
    return dtype, shape
