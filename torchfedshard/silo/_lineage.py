"""Where each sample of a dataset came from, and whether it may leave."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.wrappers import datasets_within
from torchfedshard.datasets._local import local_data_within
from torchfedshard.datasets._readers import as_rows
from torchfedshard.exchange._holdings import as_private_mask
from torchfedshard.silo._dataset import ExchangedDataset

_NO_ORIGIN = -1


class Lineage(NamedTuple):
    origin: IntArray
    """A row for each sample: its global rank and its position before any exchange."""
    private: Array
    results: list[ExchangedDataset]
    """The earlier results within the dataset."""
    warning: str | None
    """What the caller must tell the user, if a mask may have been lost."""


def lineage_of(dataset: Any, private: Any, global_rank: int) -> Lineage:
    """Combine the user's mask, ``private``, with what the results within ``dataset`` remember."""
    if any(silo.set_epoch for _, silo in local_data_within(dataset)):
        raise TypeError(
            "dataset is or holds a ReshuffledDataset, whose samples change with the epoch; pass "
            "the dataset that it was built from"
        )
    followed: list[ExchangedDataset] = []
    hidden: list[ExchangedDataset] = []
    origin, mask = _trace(dataset, followed, hidden) or _untraced(dataset)
    here = np.column_stack([np.full(len(origin), global_rank), np.arange(len(origin))])
    origin = np.where(origin == _NO_ORIGIN, here, origin)

    warning = None
    if private is not None:
        mask = mask | as_private_mask(private, len(mask))
    elif any(result.private is not None and result.private.any() for result in hidden):
        raise ValueError(
            "dataset holds an earlier result that has private samples, behind a wrapper that may "
            "reorder them; pass private= in the positions of dataset, or exchange the result itself"
        )
    elif any(result.private is None for result in followed + hidden):
        warning = (
            "dataset comes from a store of version 1, whose mask of private samples is unknown, so "
            "any of its samples may leave; pass private=, all False if none is private"
        )
    return Lineage(origin, mask, followed + hidden, warning)


def _trace(
    dataset: Any, followed: list[ExchangedDataset], hidden: list[ExchangedDataset]
) -> tuple[IntArray, Array] | None:
    """Return the origin and the mask, or ``None`` if no position leads to a result.

    Each result is added to ``followed``, or to ``hidden`` if it is behind an unknown wrapper.
    """
    if isinstance(dataset, ExchangedDataset):
        followed.append(dataset)
        mask = dataset.private
        return dataset.origin, np.zeros(len(dataset), np.bool_) if mask is None else mask
    if _indexes_as(dataset, Subset):
        if (inner := _trace(dataset.dataset, followed, hidden)) is None:
            return None
        rows = as_rows(dataset.indices)
        return inner[0][rows], inner[1][rows]
    if _indexes_as(dataset, ConcatDataset):
        traces = [_trace(part, followed, hidden) for part in dataset.datasets]
        if not any(traces):
            return None
        pairs = zip(traces, dataset.datasets, strict=True)
        origins, masks = zip(*(trace or _untraced(part) for trace, part in pairs), strict=True)
        return np.concatenate(origins), np.concatenate(masks)
    hidden += [each for each in datasets_within(dataset) if isinstance(each, ExchangedDataset)]
    return None


def _untraced(dataset: Any) -> tuple[IntArray, Array]:
    return np.full((len(dataset), 2), _NO_ORIGIN), np.zeros(len(dataset), np.bool_)


def _indexes_as(dataset: Any, base: Any) -> bool:
    """Whether ``dataset`` maps positions as ``base`` does; a subclass may have its own way."""
    kind = type(dataset)
    is_same = issubclass(kind, base) and kind.__getitem__ is base.__getitem__
    return is_same and kind.__len__ is base.__len__
