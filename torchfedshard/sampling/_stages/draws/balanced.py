"""``balance=``: every label of the source is drawn equally often."""

from functools import partial

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._core.draws import capped_even_split
from torchfedshard._core.grouping import gather, group
from torchfedshard._core.labels import Labels
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.draws.base import (
    Draws,
    RandomDraw,
    encoded_balance,
)
from torchfedshard.sampling._stages.options import Options
from torchfedshard.sampling._stages.source import Source, Sources
from torchfedshard.sampling._stages.split import IndexMap


class BalancedDraw(RandomDraw):
    def __init__(
        self, data: Data, options: Options, labels: Labels, max_repeats: int | None
    ) -> None:
        super().__init__(data, options, "balance")
        self._codes, self._max_repeats = encoded_balance(labels, data.size).codes, None
        if max_repeats is not None:
            self._max_repeats = as_int(max_repeats, "max_repeats", minimum=1)

    def settings(self) -> Settings:
        return {"balance": self.data.digest(self._codes), "max_repeats": self._max_repeats}

    def check(self, sources: Sources) -> None:
        if (epoch_size := self.options.epoch_size) is None or self._max_repeats is None:
            return
        smallest = int(sources.sizes[sources.sizes > 0].min())
        if smallest * self._max_repeats < epoch_size:
            raise ValueError(
                f"epoch_size={epoch_size} is more than a source of {smallest} samples can give "
                f"with max_repeats={self._max_repeats}; raise max_repeats, or pass max_repeats=None"
            )

    def over(self, source: Source) -> Draws:
        codes = self._codes if source.members is None else self.parts_of(source.members)
        _, offsets, entries = group(codes)
        return Draws(partial(self._maps, source, offsets), entries)

    def parts_of(self, indices: IntArray) -> Array:
        return gather(self._codes, indices)

    def _maps(self, source: Source, label_offsets: IntArray, epoch: int) -> list[IndexMap]:
        size, counts = self.size(source), np.diff(label_offsets)
        repeats = min(self._max_repeats or size, size)
        # No label can use more than `size`, and stopping there keeps the product in range.
        caps = counts * np.minimum(repeats, size // counts + 1)
        key = self.options.key("balance quotas", epoch, source.stream)
        slots = offsets_of(capped_even_split(size, caps, key))
        key = self.options.key("balance members", epoch, source.stream)
        return [_native.BalancedDraw(label_offsets, slots, np.zeros_like(counts), key).apply]
