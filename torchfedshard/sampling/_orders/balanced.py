"""``balance=``: every label of the source is drawn equally often."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.draws import capped_even_split
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._orders.base import Order, SourceOrder, Step
from torchfedshard.sampling._orders.common import DRAW_CONFLICTS, by_label, encoded_balance
from torchfedshard.sampling._source import Source, Sources
from torchfedshard.sampling._state import Settings, digest


class BalancedOrder(Order):
    keyword = "balance"
    conflicts = DRAW_CONFLICTS

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        super().__init__(keywords, options, dataset_size)
        self._max_repeats: int | None = keywords["max_repeats"]
        self._codes = encoded_balance(keywords["balance"], dataset_size).codes

    def settings(self) -> Settings:
        balance = self.is_local or digest(self._codes)
        return super().settings() | {"balance": balance, "max_repeats": self._max_repeats}

    def check(self, sources: Sources) -> None:
        if self.epoch_size is None or self._max_repeats is None:
            return
        smallest = int(sources.sizes[sources.sizes > 0].min())
        if smallest * self._max_repeats < self.epoch_size:
            raise ValueError(
                f"epoch_size={self.epoch_size} is more than a source of {smallest} samples can "
                f"give with max_repeats={self._max_repeats}; raise that, or pass max_repeats=None"
            )

    def over(self, source: Source) -> SourceOrder:
        _, offsets, entries = by_label(self._codes, source)
        return SourceOrder(partial(self._steps, source, offsets), entries)

    def _steps(self, source: Source, label_offsets: IntArray, epoch: int) -> list[Step]:
        size, counts = self.size(source), np.diff(label_offsets)
        repeats = min(self._max_repeats or size, size)
        # No label can use more than `size`, and stopping there keeps the product in range.
        caps = counts * np.minimum(repeats, size // counts + 1)
        quotas = capped_even_split(size, caps, self.key("balance quotas", source, epoch))
        key = self.key("balance members", source, epoch)
        draw = _native.BalancedDraw(label_offsets, offsets_of(quotas), np.zeros_like(counts), key)
        return [self.shuffle(source, epoch), draw.apply]
