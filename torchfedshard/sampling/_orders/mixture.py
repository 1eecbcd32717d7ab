"""``proportions=``: each part has a set share of the epoch, and its members take turns."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, FloatArray, IntArray, offsets_of
from torchfedshard._core.grouping import gather, group
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._orders.base import Order, SourceOrder, Step
from torchfedshard.sampling._orders.common import DRAW_CONFLICTS, encoded_balance, refuse_weightless
from torchfedshard.sampling._orders.parts import (
    label_weights,
    part_offsets,
    part_weights,
    weights_by_label,
)
from torchfedshard.sampling._source import Source, Sources
from torchfedshard.sampling._state import Settings, digest

_BITS = 64
"""After the point, in fixed-point numbers of draws."""


class MixtureOrder(Order):
    keyword = "proportions"
    conflicts = DRAW_CONFLICTS | {
        "a partition function": "members take turns across epochs, so they must stay the same"
    }

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        super().__init__(keywords, options, dataset_size)
        self._codes: Array | None = None
        if keywords["balance"] is None:
            self._offsets = part_offsets(keywords["dataset"], dataset_size)
            self._weights = part_weights(keywords["proportions"], self._offsets, self.is_local)
            self._given, with_samples = self._weights, self._weights[np.diff(self._offsets) > 0]
        else:
            labels, self._codes = encoded_balance(keywords["balance"], dataset_size)
            given = weights_by_label(keywords["proportions"])
            self._weights = with_samples = label_weights(given, labels, self.is_local)
            self._given = np.array([given[label] for label in sorted(given, key=str)])
        if dataset_size and not with_samples.any():
            raise ValueError("proportions are 0 for all samples, so none can be drawn; raise one")

    def settings(self) -> Settings:
        name, parts = ("parts", self._offsets) if self._codes is None else ("balance", self._codes)
        own = {"proportions": digest(self._given), name: self.is_local or digest(parts)}
        return super().settings() | own

    def check(self, sources: Sources) -> None:
        if not self._weights.all():
            refuse_weightless(sources, lambda at: self._weights[self._parts_of(at)], "proportions")

    def over(self, source: Source) -> SourceOrder:
        entries = None
        if source.members is not None:
            parts, offsets, entries = group(self._parts_of(source.members))
        elif self._codes is not None:
            parts, offsets, entries = group(self._codes)
        else:
            parts, offsets = np.flatnonzero(np.diff(self._offsets)), np.unique(self._offsets)
        return SourceOrder(partial(self._steps, source, self._weights[parts], offsets), entries)

    def _parts_of(self, indices: IntArray) -> Array:
        if self._codes is None:
            return self._offsets.searchsorted(indices, "right") - 1
        return gather(self._codes, indices)

    def _steps(
        self, source: Source, weights: FloatArray, offsets: IntArray, epoch: int
    ) -> list[Step]:
        edges, shift = _edges(weights, self.size(source)), self.key("mixture quotas", source, 0)
        before, after = (_draws_before(e, edges, shift) for e in (epoch, epoch + 1))
        slots = offsets_of((after - before).astype(np.int64))
        first_turns = (before % np.diff(offsets).astype(object)).astype(np.int64)
        key = self.key("mixture members", source, 0)
        draw = _native.BalancedDraw(offsets, slots, first_turns, key)
        return [self.shuffle(source, epoch), draw.apply]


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
