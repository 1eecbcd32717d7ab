"""Samples of any kind, each of which is encoded on its own to be sent and stored."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard.datasets._reading.readers import read_samples, reader_of
from torchfedshard.silo._encoding.codec import decode
from torchfedshard.silo._encoding.raw import Piece
from torchfedshard.silo._repeatable import encoded_sample, watched
from torchfedshard.silo._storage.sinks import LENGTH_BYTES, EncodedSink
from torchfedshard.silo._storage.writing import StoreWriter

_SMALL_BYTES = 2**16


class EncodedSamples:
    """The ``kept`` samples of ``source``, then the encoded samples of each part in turn.

    A part is what one sender sent. ``lengths`` has the size in bytes of each encoded sample.
    """

    layout = None

    def __init__(
        self,
        source: Any,
        kept: IntArray,
        files: Mapping[str, Array],
        part_sizes: list[int],
        lengths: IntArray,
    ) -> None:
        self.source, self.kept = source, kept
        self._parts = [files[_file_name(part)] for part in range(len(part_sizes))]
        self._firsts = offsets_of(np.array(part_sizes, np.int64)).tolist()
        self._offsets = offsets_of(lengths)
        spans = np.diff(self._offsets[self._firsts]).tolist()
        if spans != list(map(len, self._parts)) or (np.diff(self._offsets) <= 0).any():
            raise ValueError("the samples that arrived do not have the sizes that were sent")

    def draws(self) -> bool:
        return len(self.kept) > 0 and reader_of(self.source).draws()

    def read(self, position: int) -> Any:
        if position < len(self.kept):
            return self.source[int(self.kept[position])]
        arrival = position - len(self.kept)
        part = bisect_right(self._firsts, arrival) - 1
        start, stop = self._offsets[arrival : arrival + 2] - self._offsets[self._firsts[part]]
        return decode(self._parts[part][start:stop])

    def read_many(self, positions: IntArray) -> list[Any]:
        is_own = positions < len(self.kept)
        indices = self.kept[positions[is_own]].tolist()
        own = iter(read_samples(self.source, indices) if indices else ())
        return [next(own) if at < len(self.kept) else self.read(at) for at in positions.tolist()]


class EncodedSender:
    """Encodes some samples as one stream, and reads each only when it is needed."""

    def __init__(self, read: Callable[[int], Any], positions: IntArray, may_draw: bool) -> None:
        """If reading ``may_draw``, a random transform is looked for, now and on the way."""
        self._read = read
        self._positions = watched(read, positions) if may_draw else map(int, positions)
        self.num_sent = 0

    def __iter__(self) -> Iterator[Piece]:
        joined = bytearray()  # The channel takes longer over a small piece than a copy does.
        for position in self._positions:
            size, pieces = encoded_sample(self._read, position)
            joined += size.to_bytes(LENGTH_BYTES, "little")
            if size < _SMALL_BYTES:
                for piece in pieces:
                    joined.extend(piece)
            if max(size, len(joined)) >= _SMALL_BYTES:
                yield joined
                yield from pieces  # None are left of a small sample.
                joined = bytearray()
            self.num_sent += 1
        yield joined


def encoded_sinks(writer: StoreWriter, num_parts: int) -> list[EncodedSink]:
    return [EncodedSink(writer.create(_file_name(part))) for part in range(num_parts)]


def _file_name(part: int) -> str:
    return f"records-{part}"
