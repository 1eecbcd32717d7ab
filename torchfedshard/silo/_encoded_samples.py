"""Samples of any kind, each of which is encoded on its own to be sent and stored."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard.datasets._readers import read_samples
from torchfedshard.silo._encoding.codec import UnsupportedError, decode, encode
from torchfedshard.silo._encoding.raw import Piece
from torchfedshard.silo._storage.writing import StoreWriter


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

    def __init__(self, samples: Any, positions: IntArray) -> None:
        self._samples, self._positions = samples, positions
        self.lengths = np.zeros(len(positions), np.int64)
        self.num_sent = 0

    def __iter__(self) -> Iterator[Piece]:
        for at, position in enumerate(map(int, self._positions)):
            self.lengths[at] = yield from self._counted(position)
            self.num_sent += 1

    def _counted(self, position: int) -> Generator[Piece, None, int]:
        length = 0
        for piece in encoded_sample(self._samples.read, position):
            length += len(piece)
            yield piece
        return length


class EncodedSink:
    """Appends one sender's stream to the file of its part."""

    def __init__(self, writer: StoreWriter, part: int) -> None:
        self._writer, self._name = writer, _file_name(part)
        self.num_bytes = 0
        writer.create(self._name)

    def window(self, size: int) -> Array | None:
        return None

    def write(self, data: Array) -> None:
        self._writer.write(self._name, self.num_bytes, data)
        self.num_bytes += len(data)


def encoded_sample(read: Callable[[int], Any], position: int) -> Iterator[Piece]:
    """Read and encode one sample. An error names its position."""
    try:
        sample = read(position)
    except Exception as error:
        raise RuntimeError(f"dataset[{position}] raised {error!r}") from error
    try:
        return encode(sample)
    except UnsupportedError as error:
        raise TypeError(
            f"dataset[{position}]{error.path} is {error}, which cannot travel; have the dataset "
            "return tensors, arrays, PIL images, numbers, strings or bytes, alone or in tuples, "
            "lists and dicts"
        ) from None


def _file_name(part: int) -> str:
    return f"records-{part}"
