"""``weights=``: a sample is drawn its expected number of times, rounded up or down."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torchfedshard import _native
from torchfedshard._core.arguments import as_weights
from torchfedshard._core.arrays import FloatArray
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._orders.base import Order, SourceOrder, Step
from torchfedshard.sampling._orders.common import DRAW_CONFLICTS, refuse_weightless
from torchfedshard.sampling._source import Source, Sources
from torchfedshard.sampling._state import Settings, digest


class WeightedOrder(Order):
    keyword = "weights"
    conflicts = DRAW_CONFLICTS | dict.fromkeys(
        ("balance", "proportions"), "each says how often a sample is drawn"
    )

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        super().__init__(keywords, options, dataset_size)
        self._weights = as_weights(
            keywords["weights"], "weights", (dataset_size,), "one for each sample of the dataset"
        )
        if dataset_size and (largest := self._weights.max()) != 1:
            if largest == 0:
                raise ValueError("weights are all 0, so nothing can be drawn; raise at least one")
            self._weights /= largest  # Or their sum could overflow.

    def settings(self) -> Settings:
        return super().settings() | {"weights": self.is_local or digest(self._weights)}

    def check(self, sources: Sources) -> None:
        if sources.partition is not None and not self._weights.all():
            refuse_weightless(sources, self._weights.take, "weights")

    def over(self, source: Source) -> SourceOrder:
        weights = self._weights if source.members is None else self._weights[source.members]
        return SourceOrder(partial(self._steps, source, weights))

    def _steps(self, source: Source, weights: FloatArray, epoch: int) -> list[Step]:
        draw = _native.WeightedDraw(weights, self.size(source), self.key("weights", source, epoch))
        return [self.shuffle(source, epoch), draw.apply]
