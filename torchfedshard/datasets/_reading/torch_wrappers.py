"""Describes torch's ``Subset`` and ``ConcatDataset``."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.grouping import group
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.indices import as_rows, rows_within
from torchfedshard.datasets._reading.blocks import Blocks, concatenated_blocks
from torchfedshard.datasets._reading.wrappers import Route, Wrapper, describes

_LOOKUP_COST = 8
"""Looking up one item of a list of indices costs as much as converting this many to an array."""


@describes(Subset)
class SubsetWrapper(Wrapper):
    keeps_indices = False

    def __init__(self, dataset: Subset[object]) -> None:
        super().__init__(dataset)
        self._table: IntArray | None = None
        self._num_looked_up = 0

    def is_transparent(self) -> bool:
        """Return false unless ``indices`` lists integers. It may hold names, or be a mapping."""
        indices = self.dataset.indices
        if isinstance(indices, Mapping):
            return False
        if hasattr(indices, "keys") and list(indices.keys()) != list(range(len(indices))):
            return False
        return len(indices) == 0 or hasattr(indices[0], "__index__")

    def route(self, indices: IntArray) -> list[Route]:
        if self._table is None:
            listed = self.dataset.indices
            self._num_looked_up += len(indices)
            # A client's turn reads only a few items of a long list, so converting it would not pay.
            if not hasattr(listed, "ndim") and self._num_looked_up * _LOOKUP_COST < len(listed):
                return [Route(0, as_rows([listed[index] for index in indices.tolist()]))]
            self._table = as_rows(listed)
        return [Route(0, self._table[indices])]

    def blocks(self, inner: list[Blocks | None]) -> Blocks | None:
        assert inner[0] is not None
        return inner[0].at(rows_within(self.dataset.indices, len(self.dataset.dataset)))


@describes(ConcatDataset)
class ConcatWrapper(Wrapper):
    keeps_indices = False

    def __init__(self, dataset: ConcatDataset[object]) -> None:
        super().__init__(dataset)
        self._starts = np.array([0, *dataset.cumulative_sizes])

    def inner(self) -> Sequence[MapDataset[object]]:
        return list(self.dataset.datasets)

    def route(self, indices: IntArray) -> list[Route]:
        indices = rows_within(indices, int(self._starts[-1]))
        owners = self._starts.searchsorted(indices, "right") - 1
        children, offsets, order = group(owners)
        rows = (indices - self._starts[owners])[order]
        return [
            Route(child, rows[start:end], order[start:end])
            for child, (start, end) in zip(
                children.tolist(), pairwise(offsets.tolist()), strict=True
            )
        ]

    def blocks(self, inner: list[Blocks | None]) -> Blocks | None:
        return concatenated_blocks(inner, np.diff(self._starts).tolist())
