"""Write one sender's stream to files: as rows of columns, or as encoded samples."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard.silo._storage.files import WritableFile

LENGTH_BYTES = 8
"""In a stream, each encoded sample is preceded by its length, in this many bytes."""


class RowSink:
    """Writes a stream of one column after another to runs of rows in the columns' files."""

    def __init__(
        self, columns: Sequence[tuple[WritableFile, int]], starts: IntArray, counts: IntArray
    ) -> None:
        """Each column is a file and its bytes per row. ``starts`` and ``counts`` give the runs."""
        self._bounds = offsets_of(counts)
        self._shifts, self._count = starts - self._bounds[:-1], int(self._bounds[-1])
        self._unwritten = [(file, width) for file, width in columns if width and self._count]
        self._total = self._count * sum(width for _, width in columns)
        self._received = self._at = 0

    @property
    def num_received(self) -> int:
        return self._count * self._received // self._total if self._total else self._count

    def window(self, size: int) -> Array | None:
        if not self._unwritten:
            return None
        lengths, offsets = self._pieces(size)
        return self._unwritten[0][0].window(offsets[0], size) if lengths[0] == size else None

    def write(self, data: Array) -> None:
        self._received += len(data)
        while len(data) and self._unwritten:
            (file, width), (lengths, offsets) = self._unwritten[0], self._pieces(len(data))
            size = int(lengths.sum())
            file.write(data[:size], lengths, offsets)
            data, self._at = data[size:], (self._at + size) % (self._count * width)
            if self._at == 0:
                self._unwritten.pop(0)

    def holds(self, count: int) -> bool:
        return (self._count, self._received) == (count, self._total)

    def extents(self) -> IntArray:
        """Return the start and the length of each sample, in rows."""
        rows = np.repeat(self._shifts, np.diff(self._bounds)) + np.arange(self._count)
        return np.column_stack([rows, np.ones_like(rows)])

    def _pieces(self, size: int) -> tuple[IntArray, IntArray]:
        """Return the lengths and offsets of the next bytes, up to the end of the current column."""
        width, bounds = self._unwritten[0][1], self._bounds
        stop = min(self._at + size, self._count * width)
        first, last = bounds.searchsorted([self._at // width, (stop - 1) // width], "right") - 1
        starts = np.maximum(bounds[first : last + 1] * width, self._at)
        return np.diff(starts, append=stop), starts + self._shifts[first : last + 1] * width


class EncodedSink:
    """Writes encoded samples piece by piece as they arrive, by default end to end."""

    def __init__(self, file: WritableFile, find_room: Callable[[int], int] | None = None) -> None:
        """``find_room`` takes a sample's length and returns its offset."""
        self._offset = self._missing = 0
        self._file, self._find_room = file, find_room
        self._extents: list[int] = []
        self._header = b""

    @property
    def num_received(self) -> int:
        return len(self._extents) // 2 - (self._missing > 0)

    def window(self, size: int) -> Array | None:
        return None

    def write(self, data: Array) -> None:
        rest, pieces, offsets = data.data, [], []
        while rest:
            if not self._missing:
                size = LENGTH_BYTES - len(self._header)
                self._header, rest = self._header + rest[:size], rest[size:]
                if len(self._header) < LENGTH_BYTES:
                    break
                self._missing, self._header = int.from_bytes(self._header, "little"), b""
                if self._find_room is not None:
                    self._offset = self._find_room(self._missing)
                self._extents += self._offset, self._missing
            piece, rest = rest[: self._missing], rest[self._missing :]
            pieces.append(piece)
            offsets.append(self._offset)
            self._offset += len(piece)
            self._missing -= len(piece)
        lengths, starts = np.array([[*map(len, pieces)], offsets], np.int64)
        # Pieces that touch are written as one.
        firsts = np.flatnonzero(starts != np.append(-1, (starts + lengths)[:-1]))
        joined = np.frombuffer(b"".join(pieces), np.uint8)
        self._file.write(joined, np.add.reduceat(lengths, firsts), starts[firsts])

    def holds(self, count: int) -> bool:
        return (self.num_received, self._missing, self._header) == (count, 0, b"")

    def extents(self) -> IntArray:
        """Return the start and the length of each sample, in bytes."""
        return np.array(self._extents, np.int64).reshape(-1, 2)


def check_complete(expected: Iterable[tuple[int, RowSink | EncodedSink, int]]) -> None:
    """Raise unless all samples have arrived. Each item is a sender, its sink and its count."""
    for sender, sink, count in expected:
        if not sink.holds(count):
            raise RuntimeError(f"the data from rank {sender} has the wrong size")
