"""CRC-32, as zlib computes it, at the speed of memory."""

import zlib

from torchfedshard import _native
from torchfedshard._core.arrays import Array

_WORTH_FOLDING = 2**15
_ONES = 0xFFFFFFFF


def crc32(data: Array, value: int = 0) -> int:
    """Return ``zlib.crc32(data, value)`` for a flat array of bytes."""
    if len(data) < _WORTH_FOLDING:
        return zlib.crc32(data.data, value)
    # zlib inverts its register on the way in and out.
    return zlib.crc32(_native.fold_crc32(data, value ^ _ONES).data, _ONES)
