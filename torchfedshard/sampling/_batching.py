"""Cuts a rank's indices into batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._core.grouping import gather
from torchfedshard.sampling._point import ResumePoint
from torchfedshard.sampling._sharding import Sharding


class Steps(NamedTuple):
    """How many batches are left of an epoch."""

    own: int
    longest: int


@dataclass(frozen=True)
class FixedBatches:
    """The batches of torch's ``BatchSampler``, as arrays and from any point."""

    sharding: Sharding
    batch_size: int
    drop_last: bool

    def read(self, start: ResumePoint) -> Iterator[IntArray]:
        pending, count = [], 0
        for places, members in self.sharding.blocks(start):
            pending.append(places if members is None else gather(members, places))
            count += len(places)
            if count >= self.batch_size:
                indices, count = np.concatenate(pending), count % self.batch_size
                whole = len(indices) - count
                pending = [indices[whole:]]
                yield from indices[:whole].reshape(-1, self.batch_size)
        if count and not self.drop_last:
            yield np.concatenate(pending)

    def steps(self, start: ResumePoint) -> Steps:
        lengths = self.sharding.lengths(start)
        slack = 0 if self.drop_last else self.batch_size - 1
        return Steps(*((n + slack) // self.batch_size for n in (lengths.total, lengths.longest)))

    def point_after(self, start: ResumePoint, steps: int) -> ResumePoint:
        """A short last batch counts as a whole one, so that all ranks reach the same point."""
        if steps >= self.steps(start).longest:
            return ResumePoint(start.epoch, finished=True)
        return self.sharding.point_after(start, steps * self.batch_size)
