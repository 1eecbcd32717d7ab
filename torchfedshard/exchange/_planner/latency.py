"""How many samples fit into a time. Each limit holds in floating point, as the user checks it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import Array, FloatArray, IntArray


class Latency(NamedTuple):
    uplink: FloatArray
    downlink: FloatArray
    limit: float
    """Infinite if there is none."""

    def among(self, clients: IntArray) -> "Latency":
        return Latency(self.uplink[clients], self.downlink[clients], self.limit)

    def allows(self, sent: IntArray | int, received: IntArray | int) -> Array:
        with np.errstate(over="ignore"):
            return sent * self.uplink + received * self.downlink <= self.limit

    def most_sent(self, sendable: IntArray, growth: IntArray | int | None) -> IntArray:
        """Return what clients can send as they grow by ``growth``, or if they receive nothing."""
        return largest(
            lambda sent: self.allows(sent, 0 if growth is None else np.maximum(sent + growth, 0)),
            sendable,
        )


def largest(fits: Callable[[IntArray], Array], most: IntArray) -> IntArray:
    """Return for each client the largest count up to ``most`` that ``fits``, or else 0."""
    low, high = np.where(fits(most), most, 0), most
    while (low < high).any():
        middle = (low + high + 1) // 2
        is_fitting = fits(middle)
        low, high = np.where(is_fitting, middle, low), np.where(is_fitting, high, middle - 1)
    return low
