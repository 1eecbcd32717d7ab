"""Turns batches of indices into batches: one by one, or several in one gather."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat, starmap
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.types import MapDataset
from torchfedshard._native import NotNativeError
from torchfedshard.datasets._arrays.chunks import Arrays, split_column
from torchfedshard.datasets._arrays.indices import Rows
from torchfedshard.datasets._arrays.tree import map_columns, zip_columns
from torchfedshard.datasets._fused.batches import FusedBatches
from torchfedshard.datasets._fused.choice import with_fused_transforms
from torchfedshard.datasets._fused.pipeline import NotFusedError
from torchfedshard.datasets._reading.readers import Reader
from torchfedshard.datasets._reading.silo_watch import num_reads, split_error
from torchfedshard.datasets._reading.wrapped_reader import reader_from
from torchfedshard.datasets._transformed import describe_for_reading
from torchfedshard.loading._collate import Collate
from torchfedshard.loading._device import OnDevice
from torchfedshard.loading._own_generators import OwnGenerators
from torchfedshard.loading._seeds import with_seed

_T = TypeVar("_T")
NOT_FUSED = object()
_MAX_REFUSED_IN_A_ROW = 8
_CHUNK_BYTES = 8 << 20
"""Enough to pay for starting threads, and little enough to stay in the processor's cache."""
_FIRST_CHUNK_BATCHES, _MAX_CHUNK_BATCHES = 32, 1024
"""The first chunk is short, since a loop may take only a few batches."""


class Chunk(NamedTuple):
    """The rows of consecutive batches, and the size of each batch."""

    rows: IntArray
    sizes: list[int]


class Batcher:
    """Reads a dataset for one pass.

    Args:
        dataset: Any map-style dataset.
        collate: Turns samples into a batch.
        split_among: How many ranks split the dataset only because that is the default. If there are
            several, reading a silo's dataset is an error, since that is one rank's own.
    """

    def __init__(self, dataset: MapDataset[object], collate: Collate, split_among: int = 1) -> None:
        self._split_among = split_among
        self._description = description = describe_for_reading(dataset)
        self.reader = reader_from(dataset, description)
        self._collate = collate.with_form(self.reader.form())
        self._draws = collate.collate_fn is not None or self.reader.draws()
        self._own_generators = OwnGenerators(dataset, collate.collate_fn)
        self.has_collate_fn = collate.collate_fn is not None
        self._fused: FusedBatches | None = None
        self.why_not_fused, self._num_refused = "", 0
        try:
            self._fused = FusedBatches(description, self._collate.form)
        except NotFusedError as error:
            self.why_not_fused = str(error)

    def renewal(self) -> Callable[[], "Batcher"]:
        """Return a function that builds the batcher of a later pass. It can be pickled."""
        return partial(Batcher, self.reader.dataset, self._collate, self._split_among)

    @property
    def is_fused(self) -> bool:
        return self._fused is not None

    @property
    def is_native(self) -> bool:
        """Whether the batches are fused, and reading runs no code of the user's."""
        return self._fused is not None and not (self._fused.runs_users_code or self.has_collate_fn)

    @property
    def is_cheap(self) -> bool:
        """Whether making a batch takes less time than sending it to another process."""
        return self._fused is not None and self.is_native and self._fused.only_copies

    def read(self, rows: Rows, seed: int) -> Any:
        if self._fused is not None:
            arguments = rows, [0, len(rows)], [seed]
            if self.is_native:
                batch = self.read_fused(*arguments)
            else:
                batch = self._run_users_code(seed, self.read_fused, *arguments)
            if batch is not NOT_FUSED:
                return batch
        return self._run_users_code(seed, self._read, rows) if self._draws else self._read(rows)

    def read_fused(self, rows: Rows, offsets: list[int], seeds: list[int]) -> Any:
        """Return consecutive batches as one, or ``NOT_FUSED`` for the ordinary path."""
        fused = self._fused
        if fused is None or len(rows) == 0:
            return NOT_FUSED
        try:
            read = (
                fused.samples(rows) if self.has_collate_fn else fused.columns(rows, offsets, seeds)
            )
        except NotNativeError:  # The real steps must take one of these images.
            self._num_refused += 1
            if self._num_refused > _MAX_REFUSED_IN_A_ROW:  # Each attempt may have read files.
                self._fused = None
            return NOT_FUSED
        except NotFusedError:  # The user has changed the dataset or its transform in mid-pass.
            self._fused = None
            return NOT_FUSED
        self._num_refused = 0
        finish: Callable[[Any], Any] = (
            self._collate if self.has_collate_fn else self._collate.finish
        )
        return finish(read)

    def arrays(self) -> Arrays | None:
        """Return the dataset's arrays if the fast path gives what ``read`` would."""
        return self.reader.arrays() if self._collate.collate_fn is None else None

    def read_ahead(
        self,
        arrays: Arrays,
        indices: Iterable[IntArray],
        seeds: Iterator[int],
        device: torch.device | None,
    ) -> Iterator[Any]:
        """The fast path: yield the batch for each of ``indices``. An error ends the iterator."""
        chunks, collate = _chunks(indices, arrays.row_bytes), self._collate
        keeps_all = collate.columns is None and collate.dtype is None
        finish = arrays.collate if keeps_all else collate.finish

        def one_by_one(rows: IntArray, sizes: list[int]) -> Iterator[Any]:
            """Read a failed chunk batch by batch, so that an error is raised at its own batch."""
            return map(self.read, np.split(rows, np.cumsum(sizes[:-1], dtype=np.int64)), seeds)

        def batches_of(rows: IntArray, sizes: list[int]) -> Iterator[Any]:
            try:
                batches = arrays.take(rows, sizes)
            except Exception:
                return one_by_one(rows, sizes)
            if arrays.transform is not None:
                # A map stops at its first exhausted input, so a seed past the chunk would be lost.
                batches = map(
                    self._run_users_code,
                    islice(seeds, len(sizes)),
                    repeat(arrays.transform),
                    batches,
                    sizes,
                )
            return map(finish, batches)  # Each is transformed and cast only when it is asked for.

        if device is None or device.type == "cpu" or arrays.transform is not None:
            batches = chain.from_iterable(starmap(batches_of, chunks))
            return batches if device is None else OnDevice(batches, device, ahead=False)

        # Each chunk is copied to the device as one batch, a chunk ahead, and cut there.
        sent: list[Chunk] = []

        def whole(chunk: Chunk) -> Any:
            sent.append(chunk)
            try:
                return finish(next(arrays.take(chunk.rows, [len(chunk.rows)])))
            except Exception:
                return None

        def split(batch: Any) -> Iterator[Any]:
            rows, sizes = sent.pop(0)
            if batch is None:
                return OnDevice(one_by_one(rows, sizes), device, ahead=False)
            return zip_columns(map_columns(lambda each: iter(split_column(each, sizes)), batch))

        wholes = OnDevice(map(whole, chunks), device, ahead=arrays.on_host)
        return chain.from_iterable(map(split, wholes))

    def _run_users_code(self, seed: int, work: Callable[..., _T], *arguments: object) -> _T:
        """Call ``work`` with the generators seeded, and watch whether it reads a silo's dataset."""
        self._own_generators.seed(seed)
        if self._split_among == 1:
            return with_seed(seed, work, *arguments)
        reads_before = num_reads()
        result = with_seed(seed, work, *arguments)
        if num_reads() != reads_before:
            raise split_error("reads a silo's dataset", self._split_among)
        return result

    @lazy_property
    def _sample_reader(self) -> Reader:
        fused = with_fused_transforms(self._description)
        if fused.leaves[0] is self._description.leaves[0] and len(fused.leaves) == 1:
            return self.reader
        return reader_from(
            self.reader.dataset if fused.wrappers else fused.leaves[0].dataset, fused
        )

    def _read(self, rows: Rows) -> Any:
        if self._collate.collate_fn is None and (batch := self.reader.batch(rows)) is not None:
            return self._collate.finish(batch)
        return self._collate(self._sample_reader.samples(rows))


def _chunks(indices: Iterable[IntArray], row_bytes: int) -> Iterator[Chunk]:
    """Join batches up to the limits. A batch that exceeds them is a chunk of its own."""
    max_rows = _CHUNK_BYTES // (row_bytes + np.dtype(np.int64).itemsize)
    batches: list[IntArray] = []
    num_rows, max_batches = 0, _FIRST_CHUNK_BATCHES
    for batch in indices:
        num_rows += len(batch)
        if batches and (num_rows > max_rows or len(batches) == max_batches):
            yield Chunk(np.concatenate(batches), list(map(len, batches)))
            batches, num_rows, max_batches = [], len(batch), _MAX_CHUNK_BATCHES
        batches.append(batch)
    if batches:
        yield Chunk(np.concatenate(batches), list(map(len, batches)))
