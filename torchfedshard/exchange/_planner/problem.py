"""What there is to plan, and how it falls into batches of groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard.exchange._planner.latency import Latency
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.links import Links

_BATCH_SIZE = 3_000
"""About how many cells and flows are solved at once. The solver's time grows faster than they."""


@dataclass(frozen=True, eq=False)
class Problem:
    held: IntArray
    movable: IntArray
    totals: IntArray
    """The size of each cluster, also counting the clients of other batches."""
    max_moves: int | None
    latency: Latency
    links: Links
    least: IntArray
    most: IntArray
    """Between these lies each client's size afterwards."""

    @property
    def sizes(self) -> IntArray:
        sizes: IntArray = self.held.sum(axis=1)
        return sizes

    @property
    def may_stay(self) -> bool:
        """Whether a plan without moves is allowed."""
        return np.array_equal(self.sizes, np.clip(self.sizes, self.least, self.most))

    def limits(self, sizes: IntArray | None) -> Limits:
        """Return the limits for these sizes afterwards, or those that hold for any sizes."""
        sendable = self.movable.sum(axis=1)
        max_sent = self.latency.most_sent(sendable, None if sizes is None else sizes - self.sizes)
        return Limits(
            self.sizes if sizes is None else sizes,
            self.totals,
            self.max_moves,
            None if np.array_equal(max_sent, sendable) else max_sent,
            self.links.groups,
            None if self.links.table is None else self.links.routes(),
        )

    def in_one_cluster(self) -> "Problem":
        """Return the problem of the sizes alone."""
        held, movable = (table.sum(axis=1, keepdims=True) for table in (self.held, self.movable))
        return replace(self, held=held, movable=movable, totals=self.totals.sum(keepdims=True))

    def batches(self) -> Iterator[tuple[IntArray, "Problem"]]:
        """Yield the clients of a few whole groups, by group, and their problem without a budget."""
        links = self.links
        work = np.bincount(links.groups) + (0 if links.table is None else links.counts())
        order = np.argsort(links.groups, kind="stable")
        numbers = (offsets_of(work * len(self.totals)) // _BATCH_SIZE)[links.groups[order]]
        for clients in np.split(order, np.flatnonzero(np.diff(numbers)) + 1):
            batch = Problem(
                self.held[clients],
                self.movable[clients],
                self.totals,
                None,
                self.latency.among(clients),
                links.among(clients),
                self.least[clients],
                self.most[clients],
            )
            yield clients, batch
