"""The split stage: which positions of a source's order fall to a rank."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._stages.options import Options

CHUNK_SIZE = 16384
"""Enough indices to make Python's overhead negligible, and few enough to stay in the cache."""

IndexMap = Callable[[IntArray], IntArray]
"""One link in the chain from positions in an order to samples. It may overwrite its argument."""


class RankSlice(NamedTuple):
    """The ``length`` positions ``first``, ``first + step``, ..."""

    first: int
    step: int
    length: int
    period: int
    """If a rank reads past its slice, its positions wrap round at this one."""


class Share(NamedTuple):
    """What one rank reads of a source: its positions, and the maps from those to samples."""

    positions: RankSlice
    maps: list[IndexMap]

    def read(self, skipped: int, count: int) -> Iterator[IntArray]:
        first, step, _, period = self.positions
        for done in range(0, count, CHUNK_SIZE):
            start = (first + (skipped + done) * step) % period
            size = min(CHUNK_SIZE, count - done)
            yield applied(self.maps, _native.positions(start, step, period, size))

    def joined(self, skipped: int, count: int) -> IntArray:
        return np.concatenate([np.zeros(0, np.int64), *self.read(skipped, count)])


def applied(maps: list[IndexMap], positions: IntArray) -> IntArray:
    for index_map in maps:
        positions = index_map(positions)
    return positions


def slice_of(size: int, readers: int, reader: int, options: Options, start: int = 0) -> RankSlice:
    """Split the order from position ``start`` on, which is 0 except in the stride layout."""
    if options.layout != "block":
        return RankSlice(start + reader, readers, len(range(start + reader, size, readers)), size)
    if options.tail == "uneven":
        return even_stretch(size, readers, reader, options.offset or 0)
    length = size // readers if options.tail == "drop" else -(-size // readers)
    return RankSlice(reader * length, 1, max(0, min(length, size - reader * length)), size)


def even_stretch(size: int, readers: int, reader: int, offset: int = 0) -> RankSlice:
    """Return one of ``readers`` runs of positions, whose lengths differ by at most one.

    As in MindRecord, the longer runs go to reader ``offset`` and those after it, wrapping round.
    """
    length, longer = divmod(size + offset, readers)
    first = reader * length + min(reader, longer) - min(reader, offset)
    return RankSlice(first, 1, length + (reader < longer) - (reader < offset), size)
