"""How arrivals are sent, stored and read: as rows of arrays, or each encoded on its own.

A *place* is an index into a rank's ``ReshuffledDataset``. The rank's *table* has a row for each
place: the sample's number among all ranks' samples, and the start and the length of its data among
the arrivals. If the length is 0, the sample has not travelled, and the start is its position in the
rank's own dataset.
"""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.wrapped_reader import read_samples, reader_of
from torchfedshard.silo._encoded_senders import Outgoing, encoded_senders
from torchfedshard.silo._encoding.codec import decode
from torchfedshard.silo._reshuffling.free_space import FreeSpace
from torchfedshard.silo._row_samples import RowSamples, RowSender, column_file
from torchfedshard.silo._storage.files import DiskFile
from torchfedshard.silo._storage.sinks import EncodedSink, RowSink
from torchfedshard.silo._transport.channel import Stream

NUMBER, START, LENGTH = range(3)
_Length = TypeVar("_Length", int, IntArray)
_ALIGNMENT = 32
"""Lengths are rounded up to this, so a sample fits the gap that a slightly shorter one left."""


class RowArrivals:
    """Keeps arrivals in a file for each column. A start is a row number, and each length is 1."""

    def __init__(self, source: ArrayDataset, folder: Path) -> None:
        self._source, self._samples = source, _own_rows(source)
        self._widths = [column.width for column in self._samples.columns]
        self._files = [DiskFile(folder / column_file(n)).create() for n in range(len(self._widths))]
        self._num_mapped = 0

    def read(self, start: int, length: int) -> object:
        """Return the sample of one row of the table."""
        if length == 0:
            return self._source[start]
        samples = self._covering(start + 1)
        return samples.read(len(samples.kept) + start)

    def read_batch(self, rows: IntArray) -> Batch:
        return self._covering(_num_needed(rows)).read_batch(self._positions(rows))

    def read_many(self, rows: IntArray) -> list[object]:
        return self._covering(_num_needed(rows)).read_many(self._positions(rows))

    def streams(self, positions: dict[int, IntArray]) -> dict[int, Stream]:
        """Return a stream for each receiver, of the samples at its positions in the source."""
        return {to: RowSender(self._samples, each) for to, each in positions.items()}

    def sinks(self, in_use: IntArray, counts: list[int]) -> list[RowSink]:
        """Return a sink for each sender. The sinks spare the arrivals in the table ``in_use``."""
        taken = in_use[in_use[:, LENGTH] > 0, START]
        is_free = np.ones(len(taken) + sum(counts), np.bool_)
        is_free[taken[taken < len(is_free)]] = False
        free = np.split(np.flatnonzero(is_free), np.cumsum(counts))
        columns = list(zip(self._files, self._widths, strict=True))
        return [RowSink(columns, rows, np.ones_like(rows)) for rows in free[:-1]]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_samples": None, "_num_mapped": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _samples=_own_rows(state["_source"]))

    def _positions(self, rows: IntArray) -> IntArray:
        return rows[:, START] + rows[:, LENGTH] * len(self._samples.kept)

    def _covering(self, needed: int) -> RowSamples:
        """Return the samples, with at least ``needed`` arrivals mapped."""
        if needed > self._num_mapped:
            files = {
                column_file(number): file.mapped(needed * width)[: needed * width]
                for number, (file, width) in enumerate(zip(self._files, self._widths, strict=True))
            }
            self._samples = RowSamples(self._source, self._samples.kept, files, needed)
            self._num_mapped = needed
        return self._samples


class EncodedArrivals:
    """Keeps all encoded arrivals in one file. Starts and lengths are in bytes."""

    def __init__(self, source: MapDataset[object], folder: Path, is_declared: bool) -> None:
        """``is_declared`` says whether the user passed ``private``."""
        self._source, self._folder, self._is_declared = source, folder, is_declared
        self._file = DiskFile(folder / "samples").create()

    def read(self, start: int, length: int) -> object:
        if length == 0:
            return self._source[start]
        return decode(self._file.mapped(start + length)[start : start + length])

    def read_many(self, rows: IntArray) -> list[object]:
        positions = rows[rows[:, LENGTH] == 0, START].tolist()
        own = iter(read_samples(self._source, positions) if positions else ())
        ends = rows[:, START] + rows[:, LENGTH]
        data = self._file.mapped(int(ends.max(initial=0, where=rows[:, LENGTH] > 0)))
        return [
            decode(data[start : start + length]) if length else next(own)
            for _, start, length in rows.tolist()
        ]

    def streams(self, positions: dict[int, IntArray]) -> dict[int, Stream]:
        """Like ``RowArrivals.streams``."""
        reader = reader_of(self._source)
        read = self._source.__getitem__
        outgoing = Outgoing(read, reader.draws(), self._is_declared, reader.blocks())
        senders = encoded_senders(outgoing, positions, self._folder)
        # The pieces are copied, since they wait to be sent while the dataset may reuse its buffers.
        return {to: map(bytes, sender) for to, sender in senders.items()}

    def sinks(self, in_use: IntArray, counts: list[int]) -> list[EncodedSink]:
        """Like ``RowArrivals.sinks``."""
        taken = in_use[in_use[:, LENGTH] > 0]
        space = FreeSpace(taken[:, START], _aligned(taken[:, LENGTH]))
        return [EncodedSink(self._file, lambda size: space.take(_aligned(size))) for _ in counts]

    def compact(self, table: IntArray) -> None:
        """If gaps take more room than the arrivals of ``table``, move the arrivals to the front."""
        places = np.flatnonzero(table[:, LENGTH])
        places = places[np.argsort(table[places, START])]
        starts, lengths = table[places, START], table[places, LENGTH]
        if len(places) == 0 or starts[-1] + lengths[-1] <= 2 * _aligned(lengths).sum():
            return
        data = self._file.mapped(starts[-1] + lengths[-1])
        table[places, START] = targets = np.cumsum(_aligned(lengths)) - _aligned(lengths)
        for at in np.flatnonzero(targets != starts).tolist():
            sample = data[starts[at] : starts[at] + lengths[at]].copy()
            self._file.write(sample, lengths[at : at + 1], targets[at : at + 1])


def _num_needed(rows: IntArray) -> int:
    """Return how far into the arrivals these rows of the table reach."""
    return int(((rows[:, START] + 1) * rows[:, LENGTH]).max())


def _own_rows(source: ArrayDataset) -> RowSamples:
    return RowSamples(source, np.arange(len(source)), {}, 0)


def _aligned(length: _Length) -> _Length:
    return length + -length % _ALIGNMENT
