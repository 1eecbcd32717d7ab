"""Reads rows or encoded samples as a map-style dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard.datasets._arrays.indices import Rows, outside_error, rows_within
from torchfedshard.datasets._reading.readers import Reader, reads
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

    def __iter__(self) -> Iterator[Any]:
        # Python's default would take an IndexError inside the source for the end.
        return map(self._samples.read, range(self._size))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size:,} samples)"


@reads(SampleDataset)
class _SampleReader(Reader):
    in_arrays = True

    def samples(self, rows: Rows) -> list[Any]:
        positions = rows_within(rows, len(self.dataset))
        return self.dataset._samples.read_many(positions) if len(rows) else []

    def batch(self, rows: Rows) -> Any:
        samples = self.dataset._samples
        if not isinstance(samples, RowSamples) or len(rows) == 0:
            return None
        return samples.read_batch(rows_within(rows, len(self.dataset)))

    def draws(self) -> bool:
        return bool(self.dataset._samples.draws())
