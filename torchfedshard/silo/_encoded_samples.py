"""Samples of any kind, each of which is encoded on its own to be sent and stored."""

from bisect import bisect_right
from collections.abc import Mapping

import numpy as np

from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.forms import Fields, conformed
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks, concatenated_blocks
from torchfedshard.datasets._reading.wrapped_reader import read_samples, reader_of
from torchfedshard.silo._encoding.codec import decode
from torchfedshard.silo._storage.sinks import EncodedSink
from torchfedshard.silo._storage.writing import StoreWriter


class EncodedSamples:
    """The ``kept`` samples of ``source``, then the encoded samples of each part in turn.

    A *part* is the samples from one sender. ``lengths`` has the size in bytes of each encoded
    sample.
    """

    layout = None

    def __init__(
        self,
        source: MapDataset[object],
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

    def blocks(self) -> Blocks | None:
        """Return the source's blocks for the kept samples, followed by some for the arrivals."""
        if (of_source := reader_of(self.source).blocks()) is None:
            return None
        # The identity is left out, because it names files that differ from silo to silo.
        kept = of_source.at(self.kept)._replace(identity="")
        return concatenated_blocks([kept, None], [len(self.kept), self._firsts[-1]])

    def block_finder(self) -> FindBlocks | None:
        if (find := reader_of(self.source).block_finder()) is None:
            return None
        return lambda positions: find(self.kept[positions[positions < len(self.kept)]])

    def read(self, position: int) -> object:
        if position < len(self.kept):
            return self.source[int(self.kept[position])]
        arrival = position - len(self.kept)
        part = bisect_right(self._firsts, arrival) - 1
        start, stop = self._offsets[arrival : arrival + 2] - self._offsets[self._firsts[part]]
        return conformed(decode(self._parts[part][start:stop]), self._stored_form)

    @lazy_property
    def _stored_form(self) -> Fields | None:
        """The form of the source's samples, if those come straight from files."""
        reader = reader_of(self.source)
        form = reader.form()
        return None if form is None or form.lacking or reader.draws() else form

    def read_many(self, positions: IntArray) -> list[object]:
        is_own = positions < len(self.kept)
        indices = self.kept[positions[is_own]].tolist()
        own = iter(read_samples(self.source, indices) if indices else ())
        return [next(own) if at < len(self.kept) else self.read(at) for at in positions.tolist()]


def encoded_sinks(writer: StoreWriter, num_parts: int) -> list[EncodedSink]:
    return [EncodedSink(writer.create(_file_name(part))) for part in range(num_parts)]


def _file_name(part: int) -> str:
    return f"records-{part}"
