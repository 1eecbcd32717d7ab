"""Digests, by which ranks and stores compare things without holding or sending them."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
from zlib_ng.zlib_ng import crc32

from torchfedshard._core.arrays import Array


def digest_of(value: object, *tables: Array) -> str:
    """Hash a JSON value and tables of integers. Stores keep digests, so never change this."""
    digest = hashlib.sha256(json.dumps([value, [table.shape for table in tables]]).encode())
    for table in tables:
        digest.update(np.ascontiguousarray(table, "<i8").reshape(-1).data)
    return digest.hexdigest()[:32]


def checksum_of(pieces: Iterable[object]) -> int:
    """Return the CRC-32 of consecutive bytes."""
    checksum = 0
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return checksum
