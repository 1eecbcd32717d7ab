"""A random exchange before every epoch."""

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, as_number
from torchfedshard._core.arrays import IntArray, offsets_of
from torchfedshard._core.draws import random_order
from torchfedshard._core.grouping import gather
from torchfedshard._core.labels import as_labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard._core.types import Mask
from torchfedshard.exchange._holdings import as_private_mask
from torchfedshard.partition._partition import Partition, as_partition, at_members, from_flat


class Reshuffle:
    """A function from the epoch to a partition, in which some samples change client each epoch.

    Epoch 0 is ``partition``. Before each later epoch, every client gives up ``round(fraction * n)``
    of its ``n`` samples that are not private, drawn at random. These samples are shuffled together
    and dealt back into the vacant places, so no client's size changes. Each epoch starts from the
    previous epoch's partition. Asking for the next epoch therefore takes one such step, and jumping
    to epoch ``e`` takes up to ``e`` steps.

    Args:
        partition: Who holds which sample in epoch 0. Its clients must not overlap.
        fraction: From 0, which moves nothing, to 1, which is a full shuffle.
        private: A boolean mask over the dataset, of the samples that never leave their client.
        seed: Picks the samples that move. It must be the same on all ranks.

    Raises:
        ValueError: A sample has two owners, or ``private`` is too short.

    Examples:
        >>> reshuffle = Reshuffle(Partition.from_indices([range(4), range(4, 8)]), 0.5)
        >>> [members.tolist() for members in reshuffle(1)]
        [[0, 7, 1, 3], [4, 2, 6, 5]]
    """

    def __init__(
        self, partition: Partition, fraction: float, *, private: Mask | None = None, seed: int = 0
    ) -> None:
        self._first = as_partition(partition)
        fraction = as_number(fraction, "fraction", minimum=0, maximum=1)
        self._seed = as_seed(seed)
        _refuse_overlap(partition.indices)
        # Private samples keep their places, so the places that can change are always the same.
        self._places: IntArray | None = None
        self._offsets = partition.offsets
        if private is not None:
            mask = as_labels(private, "private")
            mask = as_private_mask(mask, len(mask)).view(np.uint8)
            self._places = np.flatnonzero(at_members(partition, mask, "private") == 0)
            self._offsets = np.searchsorted(self._places, partition.offsets)
        self._leaving = offsets_of(np.rint(fraction * np.diff(self._offsets)).astype(np.int64))
        self._latest = 0, partition

    def __call__(self, epoch: int) -> Partition:
        """Return who holds which sample in ``epoch``."""
        epoch = as_int(epoch, "epoch")
        reached, partition = latest if (latest := self._latest)[0] <= epoch else (0, self._first)
        if reached == epoch or self._leaving[-1] == 0:
            return partition
        indices = partition.indices.copy()
        for step in range(reached + 1, epoch + 1):
            self._step(indices, step)
        partition = from_flat(indices, partition.offsets)
        self._latest = epoch, partition
        return partition

    def __repr__(self) -> str:
        return (
            f"Reshuffle({self._leaving[-1]:,} of {len(self._first.indices):,} samples an epoch, "
            f"among {len(self._first):,} clients)"
        )

    def _step(self, indices: IntArray, epoch: int) -> None:
        key = derive_key(self._seed, "reshuffle places", epoch)
        places = _native.draw_subsets(self._offsets, self._leaving, key)
        if self._places is not None:
            places = gather(self._places, places)
        order = random_order(len(places), derive_key(self._seed, "reshuffle order", epoch))
        _native.permute_places(indices, places, order)


def _refuse_overlap(indices: IntArray) -> None:
    ascending = np.sort(indices)
    if len(repeated := ascending[1:][ascending[1:] == ascending[:-1]]):
        raise ValueError(
            f"partition lists the index {repeated[0]} twice, so a client could receive a sample "
            "that it holds; pass a partition whose clients do not overlap"
        )
