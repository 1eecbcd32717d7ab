"""Stage 2: which dataset index stands at each position of an epoch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray, offsets_of
from torchfedshard._core.draws import capped_even_split
from torchfedshard._core.grouping import gather, group
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._source import Source

Step = Callable[[IntArray], IntArray]
"""Maps one block of positions to the next stage's. It may overwrite the block."""

MINDSPORE_MAX_SIZE = 2**31 - 3


class Order:
    """The orders of one source, for any epoch."""

    def __init__(self, source: Source, options: Options, balance_codes: Array | None) -> None:
        if options.shuffle and options.order == "mindspore" and source.largest > MINDSPORE_MAX_SIZE:
            raise ValueError(
                f"order='mindspore' shuffles at most {MINDSPORE_MAX_SIZE} samples, not "
                f"{source.largest}; use order='native'"
            )
        self._source, self._options = source, options
        self.members = source.members
        """The dataset index of each place that the steps lead to; ``None`` if it is the place."""
        self._label_offsets: IntArray | None = None
        if balance_codes is not None:
            members = source.members
            by_label = group(balance_codes if members is None else gather(balance_codes, members))
            self.members = by_label.order if members is None else gather(members, by_label.order)
            self._label_offsets = by_label.offsets

    def steps(self, epoch: int) -> list[Step]:
        """Return the steps that lead from positions in ``epoch`` to places in ``members``."""
        steps = []
        if self._options.shuffle:
            steps.append(self._shuffle(epoch))
        if self._label_offsets is not None:
            steps.append(self._balance(self._label_offsets, epoch))
        return steps

    def _shuffle(self, epoch: int) -> Step:
        size, seed = self._source.size, self._options.seed
        if self._options.order == "native":
            return _native.Permutation(size, self._key("order", epoch)).apply
        # Both libraries add the epoch to the seed, and reproducing them means doing so too.
        if self._options.order == "mindspore":
            return _look_up(_native.mindspore_order(size, (seed + epoch + 1) % 2**32))
        generator = torch.Generator(device="cpu").manual_seed((seed + epoch) % 2**64)
        return _look_up(torch.randperm(size, generator=generator, device="cpu").numpy())

    def _balance(self, label_offsets: IntArray, epoch: int) -> Step:
        size, counts = self._source.size, np.diff(label_offsets)
        repeats = min(self._options.max_repeats or size, size)
        # No label can use more than `size`, and stopping there keeps the product in range.
        caps = counts * np.minimum(repeats, size // counts + 1)
        quotas = capped_even_split(size, caps, self._key("balance quotas", epoch))
        key = self._key("balance members", epoch)
        return _native.BalancedDraw(label_offsets, offsets_of(quotas), key).apply

    def _key(self, purpose: str, epoch: int) -> int:
        return derive_key(self._options.seed, purpose, epoch, self._source.stream)


def _look_up(table: IntArray) -> Step:
    return partial(_native.gather, table, threads=1)
