"""Joins the draw, arrange and split stages, for any source and any of its ranks."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._stages.blocks import DEFAULT_WINDOW, BlockSizes, by_block
from torchfedshard.sampling._stages.draws.base import Draw, Draws
from torchfedshard.sampling._stages.source import Source, Sources
from torchfedshard.sampling._stages.split import IndexMap, Share, applied, slice_of

MAX_LISTED = 2**31
"""The most draws of an epoch that are put in a table."""
_MINDSPORE_MAX_SIZE = 2**31 - 3


class Order:
    """Puts the draws in order. ``blocks`` and ``block_window`` are the sampler's arguments."""

    def __init__(
        self, draw: Draw, blocks: BlockSizes | None = None, block_window: int = DEFAULT_WINDOW
    ) -> None:
        self.draw, self.options = draw, draw.options
        found = draw.data.blocks()
        self.blocks = by_block(blocks, block_window, found, draw)
        self.has_silo_blocks = blocks is None and found is not None and draw.data.holds_silo
        """Whether the blocks are those that a silo's dataset has from its files."""
        self.files = "" if found is None else found.identity
        """Identifies the files that the dataset reads, if it reads any."""

    def check(self, sources: Sources) -> None:
        """Raise, on every rank alike, if some source cannot be put in this order."""
        self.draw.check(sources)
        largest = int(self.draw.sizes(sources).max())
        if self.options.order == "mindspore" and self.options.shuffle:
            if largest > _MINDSPORE_MAX_SIZE:
                raise ValueError(
                    f"order='mindspore' shuffles at most {_MINDSPORE_MAX_SIZE} samples, not "
                    f"{largest}; use order='native'"
                )
        elif self.blocks is not None and not self.draw.is_once and largest > MAX_LISTED:
            raise ValueError(
                f"an epoch has {largest:,} draws, and at most 2**31 can be arranged by block; pass "
                "a smaller epoch_size"
            )

    def maps(self, source: Source, draws: Draws, epoch: int) -> list[IndexMap]:
        """Return the maps from a position in the shuffled source to a place in its draws."""
        # Arranging by block shuffles already. If samples repeat, they are shuffled first anyway, so
        # that a sample's repeats do not all go to one rank when a block is cut between ranks.
        if not self.options.shuffle or (self.blocks is not None and self.draw.is_once):
            return draws.maps(epoch)
        return [self._shuffle(source, epoch), *draws.maps(epoch)]

    def items(
        self, sources: Sources, source: Source, epoch: int, count: int | None = None
    ) -> IntArray:
        """Return the first ``count`` draws of the shuffled source, or all. They wrap round."""
        size = self.draw.size(source)
        if size == 0 or count == 0:
            return np.zeros(0, np.int64)
        positions = _native.positions(0, 1, size, size if count is None else count)
        return applied(self._item_maps(sources, source, epoch), positions)

    def shares(self, sources: Sources, source: Source, epoch: int) -> Callable[[int], Share]:
        """Return a function from a rank's place among the source's readers to its items."""
        if self.blocks is not None:
            items = self.items(sources, source, epoch) if self.blocks.needs_items(source) else None
            return self.blocks.arranged(sources, source, epoch, items).share
        size, maps = self.draw.size(source), self._item_maps(sources, source, epoch)
        return lambda reader: Share(slice_of(size, source.readers, reader, self.options), maps)

    def _item_maps(self, sources: Sources, source: Source, epoch: int) -> list[IndexMap]:
        draws = self.draw.over(source)
        tables = (draws.entries, sources.items_of(source))
        lookups = [_lookup(table) for table in tables if table is not None]
        return self.maps(source, draws, epoch) + lookups

    def _shuffle(self, source: Source, epoch: int) -> IndexMap:
        """Return the epoch's shuffle. Those of torch and MindSpore add the epoch to the seed."""
        size, seed = self.draw.size(source), self.options.seed + epoch
        if self.options.order == "torch":
            generator = torch.Generator(device="cpu").manual_seed(seed % 2**64)
            return _lookup(torch.randperm(size, generator=generator, device="cpu").numpy())
        if self.options.order == "mindspore":
            return _lookup(_native.mindspore_order(size, (seed + 1) % 2**32))
        return _native.Permutation(size, self.options.key("order", epoch, source.stream)).apply


def _lookup(table: IntArray) -> IndexMap:
    return partial(_native.gather, table, threads=1)
