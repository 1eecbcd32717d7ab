"""``batch_size=None``: each key of the sampler gives one item, which is not batched.

The loader still reads batches. Each has one key, and its collation returns the one sample.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from torchfedshard._core.types import MapDataset
from torchfedshard.loading._collate import Collate


class ByKey:
    """Hands the dataset each key as it is, even one that is a list, a slice or a string."""

    def __init__(self, dataset: MapDataset[object]) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Any) -> object:
        return self.dataset[key]


def of_one_sample(collate: Collate) -> Collate:
    """Return a collation that applies the ``collate_fn`` to a batch's only sample."""
    return replace(collate, collate_fn=partial(_convert, collate.collate_fn or default_collate))


def _convert(collate_fn: Callable[[Any], object], samples: list[object]) -> object:
    (sample,) = samples
    return collate_fn(sample)
