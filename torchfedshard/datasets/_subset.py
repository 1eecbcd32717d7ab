"""The reader of torch's ``Subset``."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from torchfedshard._core.arrays import IntArray
from torchfedshard.datasets._arrays.chunks import Arrays
from torchfedshard.datasets._arrays.indices import Rows, as_list, as_rows, rows_within
from torchfedshard.datasets._reading.blocks import Blocks, FindBlocks
from torchfedshard.datasets._reading.readers import Reader, WrapperReader, reads

_CONVERTING_GAIN = 8
"""Converting a whole list of indices costs about as much as looking up this part of it."""


@reads(Subset)
class SubsetReader(WrapperReader):
    def __init__(self, dataset: Subset[Any]) -> None:
        super().__init__(dataset)
        self._table: IntArray | None = None
        self._num_asked = 0

    def samples(self, rows: Rows) -> list[Any]:
        return self.inner.samples(self._looked_up(rows))

    def batch(self, rows: Rows) -> Any:
        # Any other dataset may have keys that are no integers.
        return None if type(self.inner) is Reader else self.inner.batch(self.inner_rows(rows))

    def arrays(self) -> Arrays | None:
        if (arrays := self.inner.arrays()) is None:
            return None
        return arrays._replace(take=lambda rows, sizes: arrays.take(self.inner_rows(rows), sizes))

    def blocks(self) -> Blocks | None:
        if (inner := self.inner.blocks()) is None:
            return None
        block_of = inner.of(rows_within(self.dataset.indices, len(self.dataset.dataset)))
        return Blocks(np.bincount(block_of, minlength=len(inner.sizes)), block_of, inner.identity)

    def block_finder(self) -> FindBlocks | None:
        find = self.inner.block_finder()
        return find and (lambda rows: find(self.inner_rows(rows)))

    def inner_rows(self, rows: Rows) -> IntArray:
        """Return where these samples are in the wrapped dataset."""
        if self._table is None:
            indices = self.dataset.indices
            self._num_asked += len(rows)
            # A client's turn reads little of a long list.
            if not hasattr(indices, "ndim") and self._num_asked * _CONVERTING_GAIN < len(indices):
                return as_rows(self._looked_up(rows))
            self._table = as_rows(indices)
        return self._table[as_rows(rows)]

    def _looked_up(self, rows: Rows) -> list[int]:
        return list(map(self.dataset.indices.__getitem__, as_list(rows)))
