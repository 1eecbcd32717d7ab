"""The draw stage, which says how often each sample comes. This file has the default draw."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from torchfedshard import _native
from torchfedshard._core.arrays import Array, FloatArray, IntArray, group_numbers
from torchfedshard._core.cluster_index import encoding_of
from torchfedshard._core.grouping import Encoding
from torchfedshard._core.labels import Labels
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.options import Options, refuse_beside
from torchfedshard.sampling._stages.source import Source, Sources
from torchfedshard.sampling._stages.split import IndexMap

Weights: TypeAlias = Sequence[float] | Array | Tensor
Proportions: TypeAlias = Mapping[int, float] | Mapping[str, float] | Weights


class Draws(NamedTuple):
    """The draws of one source. Each has a *slot*, from 0 up."""

    maps: Callable[[int], list[IndexMap]]
    """Returns an epoch's maps, which lead from its slots to places in ``entries``."""
    entries: IntArray | None = None
    """The source's entry at each place; ``None`` if it is the place."""


class Draw:
    """Draws every sample once. With ``epoch_size``, each epoch goes on where the last stopped."""

    def __init__(self, data: Data, options: Options) -> None:
        self.data, self.options = data, options
        self.is_once = type(self) is Draw and options.epoch_size is None
        if options.epoch_size is not None:
            why = "both set the length of an epoch"
            refuse_beside("epoch_size", why, {"num_padded": options.num_padded > 0})
            why = "only the native order can draw another number of samples"
            refuse_beside("epoch_size", why, {"order": options.order != "native"})

    def settings(self) -> Settings:
        """Return what defines the draws besides the options. It must be equal on all ranks."""
        return {}

    def check(self, sources: Sources) -> None:
        """Raise, on every rank alike, if some source cannot give these draws."""

    def over(self, source: Source) -> Draws:
        """Do the work that all epochs of ``source`` share."""
        return Draws(partial(self._turns, source))

    def may_draw(self, indices: IntArray) -> Array:
        """Return a mask of the samples that some epoch can draw, if their source is read."""
        return np.ones(len(indices), np.bool_)

    def parts_of(self, indices: IntArray) -> Array:
        """Return which part of a mixture each sample belongs to."""
        return np.zeros_like(indices)

    def size(self, source: Source) -> int:
        """Return how many draws a source gives in an epoch."""
        return source.size and (self.options.epoch_size or source.size)

    def sizes(self, sources: Sources) -> IntArray:
        epoch_size = self.options.epoch_size
        return sources.sizes if epoch_size is None else np.sign(sources.sizes) * epoch_size

    def _turns(self, source: Source, epoch: int) -> list[IndexMap]:
        if self.is_once:
            return []
        size, first = source.size, epoch * self.size(source) % source.size
        maps: list[IndexMap] = [
            lambda slots: (slots + (first - size)) % size
        ]  # In range at any size.
        # If an epoch draws some samples more often than others, a fixed shuffle picks which.
        if self.options.shuffle and self.size(source) % size:
            key = self.options.key("round", 0, source.stream)
            maps.append(_native.Permutation(size, key).apply)
        return maps


class RandomDraw(Draw):
    """A draw by label or by weight, which the sampler's ``keyword`` asks for."""

    def __init__(self, data: Data, options: Options, keyword: str) -> None:
        for other, is_used, why in (
            ("num_padded", options.num_padded > 0, "placeholders have no label or weight"),
            ("shuffle=False", not options.shuffle, "such an epoch is a random draw"),
            ("order", options.order != "native", "only the native order draws by label or weight"),
            ("a ReshuffledDataset", data.is_reshuffled, "its samples change with the epoch"),
        ):
            refuse_beside(keyword, why, {other: is_used})
        super().__init__(data, options)


def encoded_balance(labels: Labels, dataset_size: int) -> Encoding:
    # A ClientSchedule encodes its labels once, and passes that to all its samplers.
    encoding = labels if isinstance(labels, Encoding) else encoding_of(labels, "balance")
    if len(encoding.codes) != dataset_size:
        raise ValueError(
            f"balance has {len(encoding.codes)} labels, but the dataset has {dataset_size} "
            "samples; pass one label for each sample of the dataset"
        )
    return encoding


def refuse_weightless(
    sources: Sources, weights_at: Callable[[IntArray], FloatArray], name: str
) -> None:
    """Raise if some source of a partition has samples, but none with a weight."""
    if (partition := sources.partition) is None or sources.source_of_client is None:
        return
    weighted_clients = group_numbers(partition.sizes)[weights_at(partition.indices) > 0]
    is_weightless = sources.sizes > 0
    is_weightless[sources.source_of_client[weighted_clients]] = False
    if is_weightless.any():
        client = np.argmax(is_weightless[sources.source_of_client] & (partition.sizes > 0))
        raise ValueError(
            f"{name} are 0 for every sample of client {client}, which leaves its rank nothing to "
            "draw; make one of them positive, or leave the client out of partition"
        )
