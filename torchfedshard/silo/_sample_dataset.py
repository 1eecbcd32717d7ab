"""Reads rows or encoded samples as a map-style dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import MAX_INDEX, IntArray
from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.datasets._arrays.forms import Fields
from torchfedshard.datasets._arrays.indices import Rows, outside_error, rows_within
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks
from torchfedshard.datasets._reading.readers import Reader, reads
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.silo._encoded_samples import EncodedSamples
from torchfedshard.silo._row_samples import RowSamples


class SampleDataset(Dataset[Any]):
    _form: Fields | None = None
    """How to collate the samples. Only the pool sets it, since it has no source dataset to ask."""

    def __init__(
        self, samples: EncodedSamples | RowSamples, size: int, form: Fields | None = None
    ) -> None:
        self._samples, self._size, self._form = samples, size, form

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int:  # A stock loader passes an int for every sample.
            index = as_int(index, "index", minimum=-MAX_INDEX)
        if not -self._size <= index < self._size:
            raise outside_error(np.array([index]), self._size)
        self._note_read(index)
        return self._samples.read(index % self._size)

    def __iter__(self) -> Iterator[Any]:
        # Python's default iteration would stop silently at an IndexError inside the source.
        return (self[index] for index in range(self._size))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size:,} samples)"

    def _note_read(self, positions: int | IntArray) -> None:
        """Record a read, in a subclass that is one rank's own. The pool records nothing."""


@reads(SampleDataset)
class _SampleReader(Reader):
    in_arrays = True
    dataset: SampleDataset

    def samples(self, rows: Rows) -> list[object]:
        return self.dataset._samples.read_many(self._noted(rows)) if len(rows) else []

    def batch(self, rows: Rows) -> Batch | None:
        samples = self.dataset._samples
        if not isinstance(samples, RowSamples) or len(rows) == 0:
            return None
        return samples.read_batch(self._noted(rows))

    def arrays(self) -> Arrays | None:
        samples = self.dataset._samples
        return samples.arrays(self._noted) if isinstance(samples, RowSamples) else None

    def form(self) -> Fields | None:
        return self.dataset._form or reader_of(self.dataset._samples.source).form()

    def draws(self) -> bool:
        return self.dataset._samples.draws()

    def reads_together(self) -> bool:
        return isinstance(self.dataset._samples, RowSamples) or not self.draws()

    def blocks(self) -> Blocks | None:
        return self.dataset._samples.blocks()

    def block_finder(self) -> FindBlocks | None:
        if (find := self.dataset._samples.block_finder()) is None:
            return None
        return lambda rows: find(rows_within(rows, len(self.dataset)))

    def _noted(self, rows: Rows) -> IntArray:
        positions = rows_within(rows, len(self.dataset))
        self.dataset._note_read(positions)
        return positions
