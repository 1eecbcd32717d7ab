"""Where each sample of a dataset came from, and whether it may leave."""

from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.types import MapDataset, Mask
from torchfedshard.datasets._reading.description import describe, locate_all
from torchfedshard.datasets._reading.rank_local import local_data_within, silo_datasets_within
from torchfedshard.datasets._reading.readers import is_users_class
from torchfedshard.datasets._reading.silo_watch import private_rows_exist
from torchfedshard.exchange._holdings import as_private_mask
from torchfedshard.silo._dataset import ExchangedDataset, may_mask_others


class Lineage(NamedTuple):
    origin: IntArray
    """A row for each sample: its global rank and its position before any exchange."""
    private: Array
    results: list[ExchangedDataset]
    """The earlier results within the dataset."""
    is_declared: bool
    """Whether the user passed ``private``, and so has said which samples may leave."""


def lineage_of(dataset: MapDataset[object], private: Mask | None, global_rank: int) -> Lineage:
    """Combine the user's mask, ``private``, with the masks of the results in ``dataset``."""
    if any(silo.set_epoch for _, silo in local_data_within(dataset)):
        raise TypeError(
            "dataset is or holds a ReshuffledDataset, whose samples change with the epoch; pass "
            "the dataset that it was built from"
        )
    description, size = describe(dataset), len(dataset)
    leaves = [leaf.dataset for leaf in description.leaves]
    followed = [leaf for leaf in leaves if isinstance(leaf, ExchangedDataset)]
    others = [leaf for leaf in leaves if not isinstance(leaf, ExchangedDataset)]
    hidden = [
        result
        for leaf in others
        for result in silo_datasets_within(leaf)
        if isinstance(result, ExchangedDataset)
    ]

    origin = np.column_stack([np.full(size, global_rank), np.arange(size)])
    mask = np.zeros(size, np.bool_)
    for part in locate_all(description, size) if followed else []:
        if isinstance(result := leaves[part.leaf], ExchangedDataset):
            origin[part.places] = result.origin[part.rows]
            if (earlier := result.private) is not None:
                mask[part.places] = earlier[part.rows]

    if private is not None:
        mask |= as_private_mask(private, size)
    else:
        _refuse_unknown_mask(followed, hidden, others)
    return Lineage(origin, mask, followed + hidden, is_declared=private is not None)


def _refuse_unknown_mask(
    followed: list[ExchangedDataset],
    hidden: list[ExchangedDataset],
    other_leaves: list[MapDataset[object]],
) -> None:
    """Raise if the dataset may have private samples at positions that only the user knows."""
    if any(result.private is not None and result.private.any() for result in hidden):
        raise ValueError(
            "dataset holds an earlier result that has private samples, behind a wrapper that may "
            "reorder them; pass private= with an entry for each sample of dataset, or exchange the "
            "result itself"
        )
    if any(result.private is None or may_mask_others(result) for result in followed + hidden):
        raise ValueError(
            "dataset comes from a store of an earlier release, which kept no mask of private "
            "samples, or cannot tell whether its dataset was reordered; pass private=, all False "
            "if none is private"
        )
    unknown = [leaf for leaf in other_leaves if is_users_class(leaf)]
    if unknown and private_rows_exist():
        raise ValueError(
            "this process has an earlier result with private samples, which may lie behind a "
            f"wrapper such as your class {type(unknown[0]).__name__}; pass private= with an entry "
            "for each sample of dataset, all False if none is private, or exchange the result "
            "itself"
        )


def check_owner(results: list[ExchangedDataset], global_rank: int) -> None:
    """Refuse another rank's store, whose mask would protect the wrong samples."""
    for result in results:
        if (owner := result._description.get("global_rank", global_rank)) != global_rank:
            raise ValueError(
                f"dataset comes from the store of global rank {owner}, but this is global rank "
                f"{global_rank}; open this silo's own store, and start each silo as the same rank"
            )
