"""``proportions=``: each part has a set fraction of the epoch, and its samples take turns."""

from functools import partial

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, FloatArray, IntArray, offsets_of
from torchfedshard._core.grouping import gather, group
from torchfedshard._core.labels import Labels
from torchfedshard.sampling._positions.state import Settings, digest
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.draws.base import (
    Draws,
    Proportions,
    RandomDraw,
    encoded_balance,
    refuse_weightless,
)
from torchfedshard.sampling._stages.draws.parts import (
    label_weights,
    part_offsets,
    part_weights,
    weights_by_label,
)
from torchfedshard.sampling._stages.options import Options, refuse_beside
from torchfedshard.sampling._stages.source import Source, Sources
from torchfedshard.sampling._stages.split import IndexMap

_BITS = 64
"""Numbers of draws are in fixed point, with this many bits after the point."""


class MixtureDraw(RandomDraw):
    def __init__(
        self, data: Data, options: Options, proportions: Proportions, balance: Labels | None
    ) -> None:
        super().__init__(data, options, "proportions")
        why = "a part's samples are read in a cycle across epochs, so they must stay the same"
        refuse_beside("proportions", why, {"a partition function": callable(data.partition)})
        self._codes: Array | None = None
        if balance is None:
            self._offsets = part_offsets(data.dataset, data.size)
            self._weights = part_weights(proportions, self._offsets, data.is_local)
            self._given, with_samples = self._weights, self._weights[np.diff(self._offsets) > 0]
        else:
            labels, self._codes = encoded_balance(balance, data.size)
            given = weights_by_label(proportions)
            self._weights = with_samples = label_weights(given, labels, data.is_local)
            self._given = np.array([given[label] for label in sorted(given, key=str)])
        if data.size and not with_samples.any():
            raise ValueError(
                "proportions are 0 for all samples, so none can be drawn; make one positive"
            )

    def settings(self) -> Settings:
        name, parts = ("parts", self._offsets) if self._codes is None else ("balance", self._codes)
        return {"proportions": digest(self._given), name: self.data.digest(parts)}

    def check(self, sources: Sources) -> None:
        if not self._weights.all():
            refuse_weightless(sources, lambda at: self._weights[self.parts_of(at)], "proportions")

    def over(self, source: Source) -> Draws:
        entries = None
        if source.members is not None:
            parts, offsets, entries = group(self.parts_of(source.members))
        elif self._codes is not None:
            parts, offsets, entries = group(self._codes)
        else:
            parts, offsets = np.flatnonzero(np.diff(self._offsets)), np.unique(self._offsets)
        return Draws(partial(self._maps, source, self._weights[parts], offsets), entries)

    def may_draw(self, indices: IntArray) -> Array:
        return self._weights[self.parts_of(indices)] > 0

    def parts_of(self, indices: IntArray) -> Array:
        if self._codes is None:
            return self._offsets.searchsorted(indices, "right") - 1
        return gather(self._codes, indices)

    def _maps(
        self, source: Source, weights: FloatArray, offsets: IntArray, epoch: int
    ) -> list[IndexMap]:
        edges = _edges(weights, self.size(source))
        shift = self.options.key("mixture quotas", 0, source.stream)
        before, after = (_draws_before(e, edges, shift) for e in (epoch, epoch + 1))
        slots = offsets_of((after - before).astype(np.int64))
        first_turns = (before % np.diff(offsets).astype(object)).astype(np.int64)
        key = self.options.key("mixture members", 0, source.stream)
        return [_native.BalancedDraw(offsets, slots, first_turns, key).apply]


def _edges(weights: FloatArray, size: int) -> Array:
    """Cut ``size`` in proportion to ``weights``, in fixed point and as Python ints."""
    scaled = np.ldexp(weights, 2 * _BITS - np.frexp(weights.max())[1])
    ends = np.array([0, *map(int, scaled.tolist())], dtype=object).cumsum()
    edges: Array = ends * (size << _BITS) // ends[-1]
    return edges


def _draws_before(epoch: int, edges: Array, shift: int) -> Array:
    """Return each part's draws in all earlier epochs, without going through them.

    Epoch ``e`` rounds the edges down after adding a fraction: ``shift`` plus the bits of ``e`` in
    reverse. The fractions of an aligned run of ``2**b`` epochs are thus evenly spaced, so that the
    run's rounded edges add up to one edge rounded to ``b`` bits (Hermite's identity).
    """
    total = np.zeros(len(edges), dtype=object)
    for b in range(epoch.bit_length()):
        if epoch >> b & 1:
            first = epoch >> (b + 1) << (b + 1)
            least = (shift + int(f"{first:0{_BITS}b}"[::-1], 2)) % (1 << (_BITS - b))
            total += (edges + least) >> (_BITS - b)
    return np.diff(total)
