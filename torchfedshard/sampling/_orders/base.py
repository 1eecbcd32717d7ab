"""The native order, which the others extend."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._source import Source, Sources
from torchfedshard.sampling._split import RankSlice, slice_of
from torchfedshard.sampling._state import Settings

MAX_EPOCH_SIZE = 2**44
"""Beyond it, weights in floating point no longer give exact counts."""

Step = Callable[[IntArray], IntArray]
"""Maps one block of positions to the next step's. It may overwrite the block."""


class SourceOrder(NamedTuple):
    """An order, applied to one source."""

    steps: Callable[[int], list[Step]]
    """From the epoch to the steps that lead from its positions to places in ``entries``."""
    entries: IntArray | None = None
    """The source's entry at each place; ``None`` if it is the place."""


class Order:
    """Every sample of the source once, in a keyed permutation that needs no table."""

    keyword: ClassVar[str] = "order"
    """The sampler's keyword that asks for it."""
    conflicts: ClassVar[Mapping[str, str]] = {}
    """The options that this order refuses, with the reason for each."""

    @classmethod
    def is_asked_for(cls, keywords: Mapping[str, Any]) -> bool:
        return keywords[cls.keyword] is not None

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        """Check this order's own ``keywords`` of the sampler."""
        self.options, self.is_local = options, keywords["local_sizes"] is not None
        self.epoch_size: int | None = keywords["epoch_size"]
        if self.epoch_size is not None:
            self.epoch_size = as_int(
                self.epoch_size, "epoch_size", minimum=1, maximum=MAX_EPOCH_SIZE
            )

    def settings(self) -> Settings:
        """Return what defines the order besides the options. It must be equal on all ranks."""
        return {} if self.epoch_size is None else {"epoch_size": self.epoch_size}

    def check(self, sources: Sources) -> None:
        """Raise, on every rank alike, if some source cannot be put in this order."""

    def over(self, source: Source) -> SourceOrder:
        """Do the work that all epochs of ``source`` share."""
        return SourceOrder(partial(self.steps, source))

    def steps(self, source: Source, epoch: int) -> list[Step]:
        return [self.shuffle(source, epoch)] if self.options.shuffle else []

    def slice_of(self, source: Source, start: int) -> RankSlice:
        return slice_of(self.size(source), source.readers, source.reader, self.options, start)

    def size(self, source: Source) -> int:
        """Return how many draws a source gives in an epoch."""
        return source.size and (self.epoch_size or source.size)

    def draws(self, sizes: IntArray) -> IntArray:
        """Like ``size``, for sources of these sizes."""
        return sizes if self.epoch_size is None else np.sign(sizes) * self.epoch_size

    def shuffle(self, source: Source, epoch: int) -> Step:
        return _native.Permutation(self.size(source), self.key("order", source, epoch)).apply

    def key(self, purpose: str, source: Source, epoch: int) -> int:
        return derive_key(self.options.seed, purpose, epoch, source.stream)
