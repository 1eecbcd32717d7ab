"""Gives a sampler's placeholders something to load."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import IntArray
from torchfedshard.data._batches import (
    BatchReader,
    Rows,
    as_rows,
    batch_reader,
    read_samples,
    reads_as,
)


class PaddedDataset(Dataset[tuple[Any, bool]]):
    """Returns ``(sample, is_real)``, so that placeholders can be left out of a metric.

    A placeholder is an index of at least ``len(dataset)``, as ``tail="pad"`` and ``num_padded``
    yield them.

    Args:
        dataset: A map-style dataset.
        padded_sample: What a placeholder loads; by default sample 0.

    Example:
        >>> padded = PaddedDataset(["a", "b"])
        >>> len(padded), padded[1], padded[2]
        (2, ('b', True), ('a', False))
    """

    def __init__(self, dataset: Any, padded_sample: Any = None) -> None:
        check_map_style(dataset, also_iterable=True)
        if padded_sample is None and len(dataset) == 0:
            raise ValueError(
                "dataset is empty, so it has no sample 0 to pad with; pass padded_sample"
            )
        self.dataset = dataset
        self.padded_sample = padded_sample

    @property
    def _local_sizes(self) -> Any:
        """Tells a sampler that each rank has a dataset of its own, if the wrapped one says so."""
        return getattr(self.dataset, "_local_sizes", None)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, bool]:
        index = as_int(index, "index", minimum=-len(self))
        if index < len(self):
            return self.dataset[index % len(self)], True
        return self.dataset[0] if self.padded_sample is None else self.padded_sample, False

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, bool]]:
        rows = as_rows(indices)
        is_real = rows < len(self)
        if type(self).__getitem__ is not PaddedDataset.__getitem__ or not self._is_plain(rows):
            return [self[index] for index in indices]
        samples = read_samples(self.dataset, np.where(is_real, rows, 0).tolist())
        return list(zip(samples, is_real.tolist(), strict=True))

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        # Python's default would index on for ever, since no index is out of range.
        return (self[index] for index in range(len(self)))

    def _is_plain(self, rows: IntArray) -> bool:
        """Whether each row is a sample of the wrapped dataset, counted from the front."""
        return bool((rows >= 0).all() and (self.padded_sample is None or (rows < len(self)).all()))


@batch_reader.register(PaddedDataset)
def _padded_reader(padded: PaddedDataset) -> BatchReader | None:
    if not reads_as(padded, PaddedDataset) or (read_inner := batch_reader(padded.dataset)) is None:
        return None

    def read(indices: Rows) -> Any:
        rows = as_rows(indices)
        is_real = rows < len(padded)
        batch = read_inner(np.where(is_real, rows, 0)) if padded._is_plain(rows) else None
        return None if batch is None else (batch, is_real)

    return read
