"""The native order, which the others extend."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._options import Options
from torchfedshard.sampling._source import Source
from torchfedshard.sampling._state import Settings

Step = Callable[[IntArray], IntArray]
"""Maps one block of positions to the next step's. It may overwrite the block."""


class SourceOrder(NamedTuple):
    """An order, applied to one source."""

    steps: Callable[[int], list[Step]]
    """From the epoch to the steps that lead from its positions to places in ``members``."""
    members: IntArray | None
    """The dataset index at each place; ``None`` if it is the place."""


class Order:
    """Every sample of the source once, in a keyed permutation that needs no table."""

    conflicts: ClassVar[Mapping[str, str]] = {}
    """The options that this order refuses, with the reason for each."""
    keyword: ClassVar[str] = "order"
    """What errors call it."""

    @staticmethod
    def is_asked_for(keywords: Mapping[str, Any]) -> bool:
        return True

    def __init__(self, keywords: Mapping[str, Any], options: Options, dataset_size: int) -> None:
        """Check this order's own ``keywords`` of the sampler."""
        self.options = options

    def settings(self, is_local: bool) -> Settings:
        """Return what defines the order besides the options. It must be equal on all ranks."""
        return {}

    def size(self, source_size: int) -> int:
        """Return how many draws a source gives in an epoch."""
        return source_size

    def over(self, source: Source) -> SourceOrder:
        """Do the work that all epochs of ``source`` share."""
        return SourceOrder(partial(self.steps, source), source.members)

    def steps(self, source: Source, epoch: int) -> list[Step]:
        return [self.shuffle(source, epoch)] if self.options.shuffle else []

    def shuffle(self, source: Source, epoch: int) -> Step:
        return _native.Permutation(self.size(source.size), self.key("order", source, epoch)).apply

    def key(self, purpose: str, source: Source, epoch: int) -> int:
        return derive_key(self.options.seed, purpose, epoch, source.stream)
