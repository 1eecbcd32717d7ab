"""``weights=``: a sample is drawn its expected number of times, rounded up or down."""

from functools import partial

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_weights
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.draws.base import (
    Draws,
    RandomDraw,
    Weights,
    refuse_weightless,
)
from torchfedshard.sampling._stages.options import Options
from torchfedshard.sampling._stages.source import Source, Sources
from torchfedshard.sampling._stages.split import IndexMap


class WeightedDraw(RandomDraw):
    def __init__(self, data: Data, options: Options, weights: Weights) -> None:
        super().__init__(data, options, "weights")
        self._weights = as_weights(
            weights, "weights", (data.size,), "one for each sample of the dataset"
        )
        if data.size and (largest := self._weights.max()) != 1:
            if largest == 0:
                raise ValueError(
                    "weights are all 0, so nothing can be drawn; make at least one positive"
                )
            self._weights /= largest  # So that their sum cannot overflow.

    def settings(self) -> Settings:
        return {"weights": self.data.digest(self._weights)}

    def check(self, sources: Sources) -> None:
        if sources.partition is not None and not self._weights.all():
            refuse_weightless(sources, self._weights.take, "weights")

    def over(self, source: Source) -> Draws:
        weights = self._weights if source.members is None else self._weights[source.members]
        return Draws(partial(self._maps, source, weights))

    def may_draw(self, indices: IntArray) -> Array:
        return self._weights[indices] > 0

    def parts_of(self, indices: IntArray) -> Array:
        """Samples whose weights have the same power of two count as one part."""
        powers: Array = np.frexp(self._weights[indices])[1]
        return powers

    def _maps(self, source: Source, weights: FloatArray, epoch: int) -> list[IndexMap]:
        key = self.options.key("weights", epoch, source.stream)
        return [_native.WeightedDraw(weights, self.size(source), key).apply]
