"""Finds the key of a sample's entry: its leaf and its row, behind any ``Subset`` or concatenation.

A wrapper that changes samples, such as an inner ``TransformedDataset``, counts as a leaf here.
"""

from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._cache.guards import may_draw_unseen, refuse_uncacheable
from torchfedshard.datasets._reading.description import Description, describe
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.datasets._reading.torchvision_datasets import can_stand_in_for
from torchfedshard.images._settings import Watch

_TRANSFORM_NAMES = ("loader", "target_transform", "transform", "transforms")
_NUM_READ_TWICE = 12


class KeyedLeaf:
    """A leaf with entries in the cache. Its ``number`` is the first half of their keys."""

    def __init__(self, dataset: MapDataset[object], number: int) -> None:
        refuse_uncacheable(dataset)
        self.dataset, self.number = dataset, number
        self.has_stand_in = can_stand_in_for(dataset)
        self.num_to_read_twice = _NUM_READ_TWICE if may_draw_unseen(dataset) else 0
        """How many more samples are read twice, to notice a generator of the dataset's own."""
        self._transforms = [
            (attributes, name, attributes[name])
            for attributes in (getattr(each, "__dict__", {}) for each in datasets_within(dataset))
            for name in _TRANSFORM_NAMES
            if name in attributes
        ]
        self._watch = Watch([transform for _, _, transform in self._transforms])

    def is_current(self) -> bool:
        """Return whether the leaf still has the transforms with which its entries were made."""
        is_same = all(attributes.get(name) is it for attributes, name, it in self._transforms)
        return is_same and not self._watch.has_changed()


def describe_for_keys(dataset: MapDataset[object]) -> Description:
    """Return the description that finds the leaves and rows of a whole batch."""
    return describe(dataset, is_leaf=lambda wrapper: wrapper.changes_samples)


def leaf_and_row(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the leaf and the row of one index.

    A description holds for one pass only, and a stock loader does not say when a pass begins. To
    make one for each read would take time in proportion to the parts of a ``ConcatDataset``.
    """
    while True:
        kind = reading_class(dataset)
        if kind is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
            index = index.item() if getattr(index, "ndim", None) == 0 else index
        elif kind is ConcatDataset and -len(dataset) <= index < len(dataset):
            index %= len(dataset)
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        else:
            return dataset, index
