"""Gives a sampler's placeholders something to load."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard.data._stacked import StackedSamples, as_rows, stacked_batch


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
        read_batch = getattr(self.dataset, "__getitems__", None)
        if (
            read_batch is None
            or type(self).__getitem__ is not PaddedDataset.__getitem__
            or (self.padded_sample is not None and not is_real.all())
            or (rows < 0).any()
        ):
            return [self[index] for index in indices]
        samples, flags = read_batch(np.where(is_real, rows, 0).tolist()), is_real.tolist()
        if (batch := stacked_batch(samples)) is None:
            return list(zip(samples, flags, strict=True))
        return StackedSamples((batch, is_real), lambda _: zip(samples, flags, strict=True))

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        # Python's default would index on for ever, since no index is out of range.
        return (self[index] for index in range(len(self)))
