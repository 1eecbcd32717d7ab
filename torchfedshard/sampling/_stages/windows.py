"""Arranges a source's draws block by block, and cuts each rank's stretch into windows.

The blocks are shuffled within *lanes*, one for each part of a mixture. A rank gets a stretch of
every lane and goes along all of them at once, so each window has the parts in proportion.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.draws import random_order
from torchfedshard.sampling._stages.source import Source
from torchfedshard.sampling._stages.split import IndexMap, RankSlice, Share


class BlockedDraws(NamedTuple):
    offsets: IntArray
    """The boundaries of the blocks that have draws."""
    items: IntArray | None
    """The draws, block after block; ``None`` if they are all indices in turn."""
    lanes: IntArray
    """The lane of each block."""


class Windows:
    """One epoch of a source, in windows of a few blocks. Without ``key``, nothing is shuffled."""

    def __init__(
        self, draws: BlockedDraws, source: Source, window: int, key: Callable[..., int] | None
    ) -> None:
        self._items, self._readers, self._key = draws.items, source.readers, key
        count = len(draws.lanes)
        blocks = np.arange(count) if key is None else random_order(count, key("blocks"))
        blocks = blocks[np.argsort(draws.lanes[blocks], kind="stable")]
        # All lanes lie end to end on one line.
        self._edges = offsets_of(np.diff(draws.offsets)[blocks])
        self._shifts = draws.offsets[blocks] - self._edges[:-1]
        self._lane_edges = np.unique(self._edges[offsets_of(np.bincount(draws.lanes))])
        # A block of each further lane may reach into the next window. So a window starts fewer new
        # blocks, and two windows still fit into the cache.
        self._new_blocks = window - (len(self._lane_edges) - 1) // 2

    def share(self, reader: int) -> Share:
        """Return a rank's share. Past its end it is read backwards, which needs no other block."""
        return self._arranged(reader)[0]

    def windows(self, reader: int) -> list[IntArray]:
        """Return the items of each of a rank's windows."""
        share, bounds = self._arranged(reader)
        return np.split(share.joined(0, share.positions.length), bounds[1:-1])

    def _arranged(self, reader: int) -> tuple[Share, IntArray]:
        # A lane gives each reader as many draws as it would get if the line were dealt in turn.
        rounds, rest = np.divmod(self._lane_edges, self._readers)
        firsts, ends = (
            self._lane_edges[:-1] + np.diff(rounds * count + np.minimum(rest, count))
            for count in (reader, reader + 1)
        )
        length = int((ends - firsts).sum())
        positions = RankSlice(0, 1, length, min(2 * max(1, length), 2**63 - 1))
        if self._edges[-1] == 0:
            return Share(positions, []), self._edges
        stretches = [pair for pair in zip(firsts, ends, strict=True) if pair[0] < pair[1]]
        # There may be more ranks than samples.
        starts, edges, bounds = self._cut(stretches or [(0, 1)])
        shifts = starts + self._shifts[self._edges.searchsorted(starts, "right") - 1] - edges[:-1]

        last = int(edges[-1]) - 1
        maps: list[IndexMap] = [lambda at: np.where(at <= last, at, last - (at - last - 1))]
        if self._key is not None:
            # A balanced draw with as many slots as members shuffles each window on its own.
            turns, key = np.zeros_like(bounds[1:]), self._key("windows", reader)
            maps.append(_native.BalancedDraw(bounds, bounds, turns, key).apply)
        maps.append(lambda at: at + shifts[edges.searchsorted(at, "right") - 1])
        if self._items is not None:
            maps.append(self._items.take)
        return Share(positions, maps), bounds

    def _cut(self, stretches: list[tuple[int, int]]) -> tuple[IntArray, IntArray, IntArray]:
        """Cut stretches of the line into pieces, each within one block and one window.

        Returns:
            Where the pieces begin on the line, window after window, and the boundaries of the
            pieces and of the windows in what the rank reads.
        """
        edges, search = self._edges, self._edges.searchsorted
        block_starts = [
            np.append(first, edges[search(first, "right") : search(end)])
            for first, end in stretches
        ]
        # A time is the fraction of each stretch that has been read.
        pairs = list(zip(block_starts, stretches, strict=True))
        times = np.concatenate([(own - first) / (end - first) for own, (first, end) in pairs])
        times = np.sort(times)[:: self._new_blocks]
        pieces = []
        for own, (first, end) in pairs:
            cuts = first + np.rint(times * (end - first)).astype(np.int64)
            points = np.union1d(np.append(own, end), cuts)
            pieces.append([points[:-1], np.diff(points), cuts.searchsorted(points[:-1], "right")])
        table = np.concatenate(pieces, axis=1)
        starts, sizes, windows = table[:, np.argsort(table[2], kind="stable")]
        edges = offsets_of(sizes)
        return starts, edges, edges[np.flatnonzero(np.diff(windows, prepend=-1, append=-1))]
