"""Reads and encodes the samples that leave a rank, as one stream of bytes for each receiver."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard.datasets._reading.blocks import Blocks
from torchfedshard.silo._encoding.raw import PIECE_BYTES, Piece
from torchfedshard.silo._privacy_guard import PrivacyGuard, guarded
from torchfedshard.silo._repeatable import encoded_sample, watched
from torchfedshard.silo._storage.sinks import LENGTH_BYTES

_SMALL_BYTES = 2**16

Encoded = tuple[int, Iterator[Piece]]
"""A sample's size in bytes, and those bytes in pieces."""


class Outgoing(NamedTuple):
    """How to read the samples that leave."""

    read: Callable[[int], object]
    may_draw: bool
    """Whether reading runs the user's code, which must then be checked for random draws."""
    is_declared: bool
    """Whether the user passed ``private``."""
    blocks: Blocks | None

    def encoded(self, positions: IntArray) -> Iterator[Encoded]:
        """Return an iterator that reads, checks and encodes each sample when it is asked for.

        A few samples are read at once, so that a random transform is refused early.
        """
        with guarded(self.is_declared):
            checked = watched(self.read, positions) if self.may_draw else map(int, positions)
        return self._encoded(checked)

    def _encoded(self, positions: Iterator[int]) -> Iterator[Encoded]:
        guard = PrivacyGuard(self.is_declared)
        for position in positions:
            encoded = encoded_sample(self.read, position)
            guard.check()
            yield encoded
            del encoded  # Free this sample before the next one is loaded.


class EncodedSender:
    """A stream of samples, each preceded by its length."""

    def __init__(self, samples: Iterator[Encoded]) -> None:
        self._samples = samples
        self.num_sent = 0

    def __iter__(self) -> Iterator[Piece]:
        # Small samples are joined, since copying one is quicker than passing it to the channel
        # alone.
        joined = bytearray()
        for size, pieces in self._samples:
            joined += size.to_bytes(LENGTH_BYTES, "little")
            if size < _SMALL_BYTES:
                for piece in pieces:
                    joined.extend(piece)
            if max(size, len(joined)) >= _SMALL_BYTES:
                yield joined
                yield from pieces  # This yields nothing for a small sample, which was joined above.
                joined = bytearray()
            self.num_sent += 1
        yield joined


def encoded_senders(
    outgoing: Outgoing, positions: Mapping[int, IntArray], folder: Path | None = None
) -> dict[int, EncodedSender]:
    """Return a stream for each receiver, of the samples at its ``positions``.

    If the dataset is stored in blocks, its outgoing samples are read now, one block after another,
    into a temporary file in ``folder``. Reading them in the streams' order would load each block
    again for each receiver and each cluster.
    """
    if outgoing.blocks is None or not positions:
        return {to: EncodedSender(outgoing.encoded(each)) for to, each in positions.items()}
    needed = np.unique(np.concatenate(list(positions.values())))
    needed = needed[np.argsort(outgoing.blocks.of(needed), kind="stable")]
    spool = _Spool(needed, outgoing.encoded(needed), folder)
    return {to: EncodedSender(map(spool.read, each.tolist())) for to, each in positions.items()}


class _Spool:
    """Keeps encoded samples on disk until they are sent."""

    def __init__(
        self, positions: IntArray, samples: Iterator[Encoded], folder: Path | None
    ) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._extents: dict[int, tuple[int, int]] = {}
        start = 0
        for position, (size, pieces) in zip(positions.tolist(), samples, strict=True):
            for piece in pieces:
                self._file.write(piece.data if isinstance(piece, np.ndarray) else piece)
            self._extents[position] = start, size
            start += size

    def read(self, position: int) -> Encoded:
        start, size = self._extents[position]
        return size, self._pieces(start, start + size)

    def _pieces(self, start: int, end: int) -> Iterator[Piece]:
        for offset in range(start, end, PIECE_BYTES):
            # The streams take turns, so another stream may have moved the file's position.
            self._file.seek(offset)
            yield self._file.read(min(PIECE_BYTES, end - offset))
