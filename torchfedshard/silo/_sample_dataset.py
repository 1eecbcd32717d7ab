"""Reads rows or encoded samples as a map-style dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import MAX_INDEX, IntArray
from torchfedshard._reading.readers import BatchReader, as_rows, batch_reader, outside_error
from torchfedshard.silo._encoded_samples import EncodedSamples
from torchfedshard.silo._row_samples import RowSamples


class SampleDataset(Dataset[Any]):
    def __init__(self, samples: EncodedSamples | RowSamples, size: int) -> None:
        self._samples, self._size = samples, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        index = as_int(index, "index", minimum=-MAX_INDEX)
        if not -self._size <= index < self._size:
            raise outside_error(np.array([index]), self._size)
        return self._samples.read(index % self._size)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self._samples.read_many(self._positions(indices)) if len(indices) else []

    def __iter__(self) -> Iterator[Any]:
        # Python's default would take an IndexError inside the source for the end.
        return map(self._samples.read, range(self._size))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size:,} samples)"

    def _positions(self, indices: Any) -> IntArray:
        positions = as_rows(indices)
        if not -self._size <= positions.min() <= positions.max() < self._size:
            raise outside_error(positions, self._size)
        return positions % self._size


@batch_reader.register(SampleDataset)
def _rows_reader(dataset: SampleDataset) -> BatchReader | None:
    samples = dataset._samples
    if not isinstance(samples, RowSamples):
        return None
    return lambda rows: samples.read_batch(dataset._positions(rows)) if len(rows) else None
