"""The samples of an ArrayDataset, which are sent and stored as the raw rows of its columns."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard.datasets._array_dataset import ArrayDataset, as_batch_of
from torchfedshard.datasets._arrays.chunks import Arrays, as_arrays
from torchfedshard.datasets._arrays.gather import row_reader, table_of
from torchfedshard.datasets._arrays.tree import Batch, map_columns, named_columns, samples_of
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.silo._encoding.raw import (
    PIECE_BYTES,
    ArraySpec,
    TensorOrArray,
    bytes_of,
    pieces_of,
)
from torchfedshard.silo._storage.sinks import RowSink
from torchfedshard.silo._storage.writing import StoreWriter
from torchfedshard.silo._transport.channel import RowSelection

_RUN_BYTES = 2**22
"""How many bytes of a column are picked at once. The progress bar moves in these steps."""


def layout_of(dataset: object) -> list[list[object]] | None:
    """Return ``columns_of(dataset)``, or ``None`` if a transform keeps it from being sent raw."""
    is_plain = isinstance(dataset, ArrayDataset) and dataset.batch_transform is None
    return columns_of(dataset) if is_plain else None


def columns_of(dataset: object) -> list[list[object]] | None:
    """Return the name, dtype and row shape of each column, if all are plain bytes."""
    if not isinstance(dataset, ArrayDataset) or reading_class(dataset) is not ArrayDataset:
        return None
    try:
        columns = named_columns(dataset.data, "data")
        return [[name, *_row_spec(column).to_json()] for name, column in columns]
    except TypeError:
        return None


class RowSamples:
    """The ``kept`` rows of ``source``, then ``num_arrived`` rows in one file for each column.

    Arrivals go through the ``batch_transform`` of ``source`` too. Stores before version 3 need
    that, because they hold untransformed rows.
    """

    def __init__(
        self, source: ArrayDataset, kept: IntArray, files: Mapping[str, Array], num_arrived: int
    ) -> None:
        self.source, self.kept = source, kept
        self.layout = layout_of(source)
        self.columns = [
            _PooledColumn(
                own, kept, files.get(column_file(number), np.empty(0, np.uint8)), num_arrived
            )
            for number, (_, own) in enumerate(named_columns(source.data, "data"))
        ]
        columns = iter(self.columns)
        arrived = map_columns(lambda _: next(columns).arrived_table(), source.data)
        self._read_arrival = row_reader(arrived) if source.batch_transform is None else None

    def draws(self) -> bool:
        return self.source.batch_transform is not None

    def blocks(self) -> Blocks | None:
        return None

    def block_finder(self) -> FindBlocks | None:
        return None

    def read(self, position: int) -> object:
        if position < len(self.kept):
            return self.source[int(self.kept[position])]
        if self._read_arrival is not None:
            return self._read_arrival(position - len(self.kept))
        return self.read_many(np.array([position]))[0]

    def arrays(self, check: Callable[[IntArray], IntArray]) -> Arrays | None:
        """Return a way to gather several batches at once. ``check`` turns rows into positions."""
        of_source = as_arrays(self.source.data, None)
        if of_source is None or not of_source.on_host or self.draws():
            return None

        def take(rows: IntArray, sizes: list[int]) -> Iterator[Batch]:
            chunk = as_arrays(self.read_batch(check(rows)), None)
            assert chunk is not None
            return chunk.take(np.arange(len(rows)), sizes)

        # A chunk is copied twice, and both copies should stay in the cache.
        return of_source._replace(take=take, row_bytes=2 * of_source.row_bytes)

    def read_many(self, positions: IntArray) -> list[object]:
        return samples_of(self.read_batch(positions))

    def read_batch(self, positions: IntArray) -> Batch:
        columns = iter(self.columns)
        data = map_columns(lambda _: next(columns).values(positions), self.source.data)
        return as_batch_of(self.source, data, len(positions))


class RowSender:
    """Sends some rows as one stream: their values in the first column, then in the next."""

    def __init__(self, rows: RowSamples, positions: IntArray) -> None:
        self._columns, self._positions = rows.columns, positions
        self._row_bytes = sum(column.width for column in rows.columns)
        self.num_sent = 0

    def __iter__(self) -> Iterator[Array | RowSelection]:
        sent = 0
        for column in self._columns:
            for piece in column.pieces(self._positions):
                yield piece
                sent += piece.nbytes
                self.num_sent = sent // self._row_bytes


def row_sinks(writer: StoreWriter, rows: RowSamples, part_sizes: list[int]) -> list[RowSink]:
    """Return a sink for each part. The parts follow each other in each column's file."""
    counts = np.array(part_sizes, np.int64)
    columns = [
        (writer.create(column_file(number), sum(part_sizes) * column.width), column.width)
        for number, column in enumerate(rows.columns)
    ]
    runs = zip(offsets_of(counts)[:-1, None], counts[:, None], strict=True)
    return [RowSink(columns, *run) for run in runs]


class _PooledColumn:
    def __init__(
        self, own: TensorOrArray, kept: IntArray, arrived: Array, num_arrived: int
    ) -> None:
        self._own, self._kept, self._spec = own, kept, _row_spec(own)
        self.width = self._spec.nbytes
        self._arrived = arrived.reshape(num_arrived, self.width)

    def values(self, positions: IntArray) -> TensorOrArray:
        spec = ArraySpec(self._spec.dtype, (len(positions), *self._spec.shape))
        values = spec.holding(self._bytes(positions))
        return values.to(self._own.device) if isinstance(values, torch.Tensor) else values

    def arrived_table(self) -> Array | None:
        """View the arrivals with the dtype and shape of the rank's own column, if that is plain."""
        if (own := table_of(self._own)) is None or self._arrived.size == 0:
            return None
        return self._arrived.view(own.dtype).reshape(-1, *own.shape[1:])

    def pieces(self, positions: IntArray) -> Iterator[Array | RowSelection]:
        if self.width == 0:
            return
        run_rows = max(1, _RUN_BYTES // max(self.width, 256))
        for start in range(0, len(positions), run_rows):
            run, table = positions[start : start + run_rows], self._own_table()
            if table is not None and run.max() < len(self._kept):
                yield RowSelection(table, self._kept[run])
            elif step := PIECE_BYTES // self.width:
                for first in range(0, len(run), step):
                    yield self._bytes(run[first : first + step]).reshape(-1)
            else:
                for position in run.tolist():
                    yield from self._wide_row(position)

    def _wide_row(self, position: int) -> Iterator[Array]:
        if position < len(self._kept):
            return pieces_of(self._own[int(self._kept[position]), ...])
        return pieces_of(self._arrived[position - len(self._kept)])

    def _bytes(self, positions: IntArray) -> Array:
        is_own = positions < len(self._kept)
        rows = np.empty((len(positions), self.width), np.uint8)
        if self.width and (table := self._own_table()) is not None:
            places = positions + (len(table) - len(self._kept))
            places[is_own] = self._kept[positions[is_own]]
            _native.copy_rows_of_two(table, self._arrived, places, rows)
            return rows
        if is_own.all():
            return self._own_bytes(self._kept[positions])
        rows[is_own] = self._own_bytes(self._kept[positions[is_own]])
        rows[~is_own] = self._arrived.take(positions[~is_own] - len(self._kept), axis=0)
        return rows

    def _own_bytes(self, indices: IntArray) -> Array:
        is_tensor = isinstance(self._own, torch.Tensor)
        picked = self._own[torch.from_numpy(indices) if is_tensor else indices]
        return bytes_of(picked).reshape(len(indices), self.width)

    def _own_table(self) -> Array | None:
        """View the column as rows of bytes, or return ``None`` if it is not contiguous.

        The view is not kept: it would dangle once a tensor is moved to shared memory for a worker.
        """
        own = self._own
        if isinstance(own, torch.Tensor):
            is_plain = own.is_cpu and own.is_contiguous() and not (own.is_conj() or own.is_neg())
        else:
            is_plain = own.flags.c_contiguous
        return bytes_of(own).reshape(len(own), self.width) if is_plain else None


def _row_spec(column: TensorOrArray) -> ArraySpec:
    dtype, shape = ArraySpec.of(column)
    return ArraySpec(dtype, shape[1:])


def column_file(column: int) -> str:
    return f"column-{column}"
