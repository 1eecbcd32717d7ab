"""``blocks=``: the arrange stage for storage that is slow to seek."""

import reprlib
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, plain_scalar
from torchfedshard._core.arrays import Array, IntArray, offsets_of, sums_by
from torchfedshard._core.grouping import encode, gather, group
from torchfedshard._core.labels import as_labels
from torchfedshard.datasets._reading.blocks import Blocks
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._stages.draws.base import Draw
from torchfedshard.sampling._stages.options import Default, refuse_beside
from torchfedshard.sampling._stages.source import Source, Sources
from torchfedshard.sampling._stages.windows import BlockedDraws, Windows

BlockSizes: TypeAlias = int | Sequence[int] | Array
"""The size of all blocks, or that of each."""

DEFAULT_WINDOW = Default(8)
_MAX_BLOCKS = 2**28
_VOTES = 15
"""How many of a block's draws are looked up to decide which part of a mixture it belongs to."""


class ByBlock:
    def __init__(self, blocks: Blocks, window: int, draw: Draw) -> None:
        self._blocks, self._window, self._draw = blocks, window, draw
        self._offsets = offsets_of(blocks.sizes[blocks.sizes > 0])
        self.are_single = len(self._offsets) > draw.data.size
        """Whether each sample is a block, so that the order is a full shuffle."""

    def settings(self) -> Settings:
        layout = self._offsets if self._blocks.block_of is None else self._blocks.block_of
        return {"blocks": self._draw.data.digest(layout), "block_window": self._window}

    def needs_items(self, source: Source) -> bool:
        """Return whether the draws must be listed. A whole dataset's follow from its blocks."""
        is_whole = self._draw.is_once and source.members is None
        return not is_whole or self._blocks.block_of is not None

    def arranged(
        self, sources: Sources, source: Source, epoch: int, items: IntArray | None
    ) -> Windows:
        """Arrange ``items``, the draws of ``source``. ``None`` stands for each sample once."""
        if items is None:
            draws = BlockedDraws(self._offsets, None, np.zeros_like(self._offsets[1:]))
        else:
            _, offsets, order = group(self._current_blocks().of(sources.indices_of(items)))
            items = gather(items, order)
            draws = BlockedDraws(offsets, items, self._lanes(sources, items, offsets))
        key = partial(self._key, epoch, source) if self._draw.options.shuffle else None
        return Windows(draws, source, self._window, key)

    def _current_blocks(self) -> Blocks:
        """Return the blocks. Those of a reshuffled dataset change from epoch to epoch."""
        data = self._draw.data
        if data.is_reshuffled and self._blocks.block_of is not None:
            return data.blocks() or self._blocks
        return self._blocks

    def _key(self, epoch: int, source: Source, purpose: str, *more: int) -> int:
        return self._draw.options.key(purpose, epoch, source.stream, *more)

    def _lanes(self, sources: Sources, items: IntArray, offsets: IntArray) -> IntArray:
        """Give the blocks of each part a lane. There are no more lanes than a window has blocks."""
        sizes = np.diff(offsets)
        if len(sizes) == 0:
            return sizes
        voters = items[offsets[:-1, None] + sizes[:, None] * np.arange(_VOTES) // _VOTES]
        votes = self._draw.parts_of(sources.indices_of(voters.ravel())).reshape(voters.shape)
        # The median is the majority, if there is one.
        keys, codes = encode(np.sort(votes)[:, _VOTES // 2].astype(np.int64))
        totals = sums_by(codes, sizes, len(keys))
        lanes = _native.pack_by_size(totals, min(len(keys), self._window))
        # A lane with no draw in some windows would have its block fetched again and again.
        lanes[sums_by(lanes, totals, len(keys))[lanes] < len(sizes)] = lanes[totals.argmax()]
        return gather(lanes, codes.astype(np.int64))


def by_block(
    given: BlockSizes | None, window: int, found: Blocks | None, draw: Draw
) -> ByBlock | None:
    """Return the stage for the blocks that were ``given``, or else ``found`` in the dataset."""
    options = draw.options
    obstacles = {
        "layout='stride'": (options.layout == "stride", "a rank gets a stretch of the blocks"),
        "offset": (options.offset is not None, "a rank gets a stretch of the blocks"),
        "num_padded": (options.num_padded > 0, "placeholders lie in no block"),
        "order": (options.order != "native", "only the native order can shuffle by block"),
    }
    if given is not None:
        for other, (is_used, why) in obstacles.items():
            refuse_beside("blocks", why, {other: is_used})
        found = Blocks(_block_sizes(plain_scalar(given), draw.data.size))
    elif found is None or not options.shuffle or any(used for used, _ in obstacles.values()):
        if not isinstance(window, Default):
            raise ValueError(
                f"block_window={window!r} would be ignored, since this order has no blocks; pass "
                "blocks, or leave it out"
            )
        return None
    stage = ByBlock(found, as_int(window, "block_window", minimum=1), draw)
    return None if stage.are_single and not draw.is_once else stage


def _block_sizes(blocks: BlockSizes, dataset_size: int) -> IntArray:
    if not hasattr(blocks, "__len__"):
        size = as_int(blocks, "blocks", minimum=1)
        if dataset_size > size * _MAX_BLOCKS:
            raise ValueError(
                f"blocks={size} cuts {dataset_size} samples into more than 2**28 blocks; pass a "
                "larger size"
            )
        return np.append(np.full(dataset_size // size, size, np.int64), dataset_size % size)
    sizes = as_labels(blocks, "blocks")
    if sizes.dtype.kind not in "iu" or (sizes < 0).any():
        raise ValueError(f"blocks must be sizes of at least 0, not {reprlib.repr(blocks)}")
    if (total := sum(sizes.tolist())) != dataset_size:
        raise ValueError(
            f"blocks add up to {total} samples, but the dataset has {dataset_size}; pass the size "
            "of every block, in the dataset's order"
        )
    return sizes.astype(np.int64)
