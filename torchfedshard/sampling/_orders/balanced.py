"""``balance=``: every label of the source is drawn equally often."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.draws import capped_even_split
from torchfedshard._core.grouping import Encoding, encode, gather, group
from torchfedshard._core.labels import as_labels
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._orders.base import Order, SourceOrder, Step
from torchfedshard.sampling._source import Source
from torchfedshard.sampling._state import Settings, digest


class BalancedOrder(Order):
    keyword = "balance"
    conflicts: ClassVar = {
        "num_padded": "placeholders have no label",
        "shuffle=False": "a balanced epoch is a random draw",
        "order": "only the native order can draw by label",
    }

    @staticmethod
    def is_asked_for(keywords: Mapping[str, Any]) -> bool:
        return keywords["balance"] is not None

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        super().__init__(keywords, options, dataset_size)
        self._max_repeats: int | None = keywords["max_repeats"]
        labels = keywords["balance"]
        is_encoded = isinstance(labels, Encoding)  # A schedule encodes once for all its samplers.
        self._codes = (labels if is_encoded else encode(as_labels(labels, "balance"))).codes
        if len(self._codes) != dataset_size:
            raise ValueError(
                f"balance has {len(self._codes)} labels, but the dataset has {dataset_size} "
                "samples; pass one label for each sample of the dataset"
            )

    def settings(self, is_local: bool) -> Settings:
        return {"balance": is_local or digest(self._codes), "max_repeats": self._max_repeats}

    def over(self, source: Source) -> SourceOrder:
        members = source.members
        by_label = group(self._codes if members is None else gather(self._codes, members))
        members = by_label.order if members is None else gather(members, by_label.order)
        return SourceOrder(partial(self._steps, source, by_label.offsets), members)

    def _steps(self, source: Source, label_offsets: IntArray, epoch: int) -> list[Step]:
        size, counts = source.size, np.diff(label_offsets)
        repeats = min(self._max_repeats or size, size)
        # No label can use more than `size`, and stopping there keeps the product in range.
        caps = counts * np.minimum(repeats, size // counts + 1)
        quotas = capped_even_split(size, caps, self.key("balance quotas", source, epoch))
        key = self.key("balance members", source, epoch)
        draw = _native.BalancedDraw(label_offsets, offsets_of(quotas), key)
        return [self.shuffle(source, epoch), draw.apply]
