"""A point in training."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray


class Leg(NamedTuple):
    """A part of an epoch that was read on one number of ranks."""

    world_size: int
    steps: int

    def unread(self, by_source: Iterable[IntArray]) -> IntArray:
        """Join what this leg left of each source. An epoch that goes on has something left."""
        items = np.concatenate(list(by_source))
        if len(items) == 0:
            raise ValueError(
                f"state is damaged: {self.steps} steps on {self.world_size} ranks lie beyond the "
                "epoch"
            )
        return items


class ResumePoint(NamedTuple):
    """A point in training, the same on all ranks."""

    epoch: int
    position: int = 0
    """How many indices all ranks together have taken in the epoch, since the last of ``legs``."""
    finished: bool = False
    legs: tuple[Leg, ...] = ()
    """What earlier jobs have read of the epoch, where a position alone cannot say."""
    in_batches: bool = False
    """It counts the batches of a ``TokenBatchSampler``, not indices."""

    @property
    def is_midway(self) -> bool:
        return bool(self.position or self.legs)


PointAfter = Callable[[ResumePoint, int], ResumePoint]
"""From a point and a number of steps on every rank to the point that they reach."""
