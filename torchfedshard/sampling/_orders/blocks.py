"""``blocks=``: a shuffle for storage that is slow to seek."""

import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, plain_scalar
from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.draws import random_order
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import as_labels
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._orders.base import Order, SourceOrder, Step
from torchfedshard.sampling._source import Source
from torchfedshard.sampling._split import RankSlice, even_stretch
from torchfedshard.sampling._state import Settings, digest

_MAX_BLOCKS = 2**28


class BlockOrder(Order):
    keyword = "blocks"
    conflicts: ClassVar = {
        **dict.fromkeys(
            ("weights", "balance", "proportions", "epoch_size"), "it reads every sample once"
        ),
        **dict.fromkeys(("layout='stride'", "offset"), "it gives each rank a stretch of blocks"),
        "num_padded": "placeholders lie in no block",
        "order": "only the native order can shuffle by block",
    }

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        super().__init__(keywords, options, dataset_size)
        self._offsets = _block_offsets(plain_scalar(keywords["blocks"]), dataset_size)
        self._window = as_int(keywords["block_window"], "block_window", minimum=1)

    def settings(self) -> Settings:
        return {"blocks": self.is_local or digest(self._offsets), "block_window": self._window}

    def over(self, source: Source) -> SourceOrder:
        if source.members is None:
            return SourceOrder(partial(self._steps, source, self._offsets))
        _, offsets, entries = group(self._offsets.searchsorted(source.members, "right"))
        return SourceOrder(partial(self._steps, source, offsets), entries)

    def slice_of(self, source: Source, start: int) -> RankSlice:
        """Positions count within the rank's stretch, to its end and then back.

        A short rank thus repeats from the blocks that it has just read.
        """
        length = even_stretch(source.size, source.readers, source.reader).length
        return RankSlice(0, 1, length, min(2 * max(1, length), 2**63 - 1))

    def _steps(self, source: Source, offsets: IntArray, epoch: int) -> list[Step]:
        starts, sizes = offsets[:-1], np.diff(offsets)
        if self.options.shuffle:
            blocks = random_order(len(sizes), self.key("blocks", source, epoch))
            starts, sizes = starts[blocks], sizes[blocks]
        first, _, length, _ = even_stretch(source.size, source.readers, source.reader)
        first, length = first % source.size, max(1, length)  # There may be more ranks than samples.

        # This rank's blocks, and where each begins in its stretch. The first may begin before it.
        edges = offsets_of(sizes) - first
        own = slice(edges.searchsorted(0, "right") - 1, edges.searchsorted(length))
        edges, shifts = edges[own], starts[own] - edges[own]
        steps: list[Step] = [lambda at: np.where(at < length, at, length - 1 - (at - length))]
        if self.options.shuffle:
            windows = np.append(edges[:: self._window].clip(0), length)
            key = derive_key(self.options.seed, "windows", epoch, source.stream, source.reader)
            # With a slot for each member, this draw permutes each window.
            draw = _native.BalancedDraw(windows, windows, np.zeros_like(windows[1:]), key)
            steps.append(draw.apply)
        return [*steps, lambda at: at + shifts[edges.searchsorted(at, "right") - 1]]


def _block_offsets(blocks: Any, dataset_size: int) -> IntArray:
    """Return the boundaries of the blocks that have samples."""
    if not hasattr(blocks, "__len__"):
        size = as_int(blocks, "blocks", minimum=1)
        if dataset_size > size * _MAX_BLOCKS:
            raise ValueError(
                f"blocks={size} cuts {dataset_size} samples into more than 2**28 blocks; pass a "
                "larger size"
            )
        return np.append(np.arange(-(-dataset_size // size), dtype=np.int64) * size, dataset_size)
    sizes = as_labels(blocks, "blocks")
    if sizes.dtype.kind not in "iu" or (sizes < 0).any():
        raise ValueError(f"blocks must be sizes of at least 0, not {reprlib.repr(blocks)}")
    if (total := sum(sizes.tolist())) != dataset_size:
        raise ValueError(
            f"blocks add up to {total} samples, but the dataset has {dataset_size}; pass the size "
            "of every block, in the dataset's order"
        )
    return offsets_of(sizes[sizes > 0].astype(np.int64))
