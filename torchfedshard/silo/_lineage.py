"""Where each sample of a dataset came from, and whether it may leave."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard.datasets._arrays.indices import as_rows
from torchfedshard.datasets._reading.rank_local import local_data_within, silo_datasets_within
from torchfedshard.datasets._reading.readers import reading_class
from torchfedshard.datasets._transformed import TransformedDataset
from torchfedshard.exchange._holdings import as_private_mask
from torchfedshard.silo._dataset import ExchangedDataset, may_mask_others

_NO_ORIGIN = -1


class Lineage(NamedTuple):
    origin: IntArray
    """A row for each sample: its global rank and its position before any exchange."""
    private: Array
    results: list[ExchangedDataset]
    """The earlier results within the dataset."""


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

    if private is not None:
        mask = mask | as_private_mask(private, len(mask))
    elif any(result.private is not None and result.private.any() for result in hidden):
        raise ValueError(
            "dataset holds an earlier result that has private samples, behind a wrapper that may "
            "reorder them; pass private= in the positions of dataset, or exchange the result itself"
        )
    elif any(result.private is None or may_mask_others(result) for result in followed + hidden):
        raise ValueError(
            "dataset comes from a store of an earlier release, which kept no mask of private "
            "samples, or cannot tell whether its dataset was reordered; pass private=, all False "
            "if none is private"
        )
    return Lineage(origin, mask, followed + hidden)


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
    if _indexes_as(dataset, TransformedDataset):
        hidden += silo_datasets_within(dataset.transform)
        return _trace(dataset.dataset, followed, hidden)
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
    hidden += silo_datasets_within(dataset)
    return None


def _untraced(dataset: Any) -> tuple[IntArray, Array]:
    return np.full((len(dataset), 2), _NO_ORIGIN), np.zeros(len(dataset), np.bool_)


def _indexes_as(dataset: Any, base: Any) -> bool:
    """Whether ``dataset`` maps positions as ``base`` does; a subclass may have its own way."""
    has_same_length = getattr(type(dataset), "__len__", None) is base.__len__
    return has_same_length and reading_class(dataset) is base


def check_owner(results: list[ExchangedDataset], global_rank: int) -> None:
    """Refuse another rank's store, whose mask would protect the wrong samples."""
    for result in results:
        if (owner := result._description.get("global_rank", global_rank)) != global_rank:
            raise ValueError(
                f"dataset comes from the store of global rank {owner}, but this is global rank "
                f"{global_rank}; open this silo's own store, and start each silo as the same rank"
            )
