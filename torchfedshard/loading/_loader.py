"""From a dataset to this rank's ``DataLoader``."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from torchfedshard._distributed.ranks import Group
from torchfedshard.loading._arguments import loader_arguments
from torchfedshard.loading._batch_loader import BatchLoader


def make_loader(
    dataset: Any,
    batch_size: int,
    *,
    train: bool = True,
    sampler: Iterable[int] | None = None,
    columns: str | Iterable[str | int] | None = None,
    dtype: Any = None,
    drop_last: bool | None = None,
    group: Group = None,
    **loader_options: Any,
) -> DataLoader[Any]:
    """Return a ``DataLoader`` over this rank's share of ``dataset``.

    Call ``loader.sampler.set_epoch(epoch)`` before each training epoch. ``ShardLoader``
    gives the same batches, and can also save and load its position.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank.
        train: Shuffle, and give all ranks equally many steps. If false, the ranks together yield
            every sample once, in order, and their steps may differ.
        sampler: Takes the place of the sampler that ``train`` picks.
        columns: The keys of a dict sample, or the positions in a tuple sample, to keep.
        dtype: The type for all floating columns, or a dict from column to type.
        drop_last: Leave out a last batch that is short; by default, in training only.
        group: The process group or one-dimensional ``DeviceMesh`` whose ranks share the dataset.
        **loader_options: For ``DataLoader``: ``num_workers``, ``pin_memory``, ``collate_fn`` and
            so on. ``shuffle`` overrides what ``train`` implies.

    Returns:
        A ``DataLoader`` without state. Set its epoch with ``loader.sampler.set_epoch``.

    Raises:
        ValueError: Training would have no batches on this rank, the sampler was built for another
            dataset, or two arguments conflict.

    Examples:
        >>> [batch.tolist() for batch in make_loader(range(5), 2, train=False)]
        [[0, 1], [2, 3], [4]]
        >>> import torch
        >>> samples = [{"x": 0.5, "y": 1, "note": "a"}] * 5
        >>> next(iter(make_loader(samples, 2, columns=["x"], dtype=torch.float16)))
        {'x': tensor([0.5000, 0.5000], dtype=torch.float16)}
    """
    if "batch_sampler" in loader_options:
        raise TypeError("make_loader takes no batch_sampler; use ShardLoader, which does")
    arguments = loader_arguments(
        dataset, batch_size, train, sampler, columns, dtype, drop_last, group, loader_options
    )
    return BatchLoader(**arguments)
