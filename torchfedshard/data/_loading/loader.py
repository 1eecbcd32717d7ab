"""From a dataset to this rank's ``DataLoader``."""

import reprlib
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from torchfedshard._core.arguments import as_flag, as_int, check_map_style
from torchfedshard.data._loading.batch_loader import BatchLoader
from torchfedshard.data._loading.collate import Collate, check_names
from torchfedshard.data._mindrecord_dataset import MindRecordDataset
from torchfedshard.data._padded import PaddedDataset
from torchfedshard.sampling._sampler import DistributedShardSampler, sharding_of

_MISPLACED_OPTIONS = {
    "batch_sampler": "pass sampler and batch_size, or build a DataLoader yourself",
    **{
        name: f"pass sampler=DistributedShardSampler(dataset, {name}=...)"
        for name in ("seed", "partition", "local_sizes", "balance", "tail", "num_replicas", "rank")
    },
}


def make_loader(
    dataset: Any,
    batch_size: int,
    *,
    train: bool = True,
    sampler: Iterable[int] | None = None,
    columns: str | Iterable[str | int] | None = None,
    dtype: Any = None,
    drop_last: bool | None = None,
    **loader_options: Any,
) -> DataLoader[Any]:
    """Return a ``DataLoader`` over this rank's share of ``dataset``.

    Call ``loader.sampler.set_epoch(epoch)`` before each training epoch.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank.
        train: Shuffle, and give all ranks equally many steps. If false, the ranks together yield
            every sample once, in order, and their steps may differ.
        sampler: Takes the place of the sampler that ``train`` picks.
        columns: The keys of a dict sample, or the positions in a tuple sample, to keep.
        dtype: The type for all floating columns, or a dict from column to type.
        drop_last: Leave out a last batch that is short; by default, in training only.
        **loader_options: For ``DataLoader``: ``num_workers``, ``pin_memory``, ``collate_fn`` and
            so on. ``shuffle`` overrides what ``train`` implies.

    Example:
        >>> [batch.tolist() for batch in make_loader(range(5), 2, train=False)]
        [[0, 1], [2, 3], [4]]
        >>> samples = [{"x": 0.5, "y": 1, "note": "a"}] * 5
        >>> next(iter(make_loader(samples, 2, columns=["x"], dtype=torch.float16)))
        {'x': tensor([0.5000, 0.5000], dtype=torch.float16)}
    """
    check_map_style(dataset)
    batch_size, train = as_int(batch_size, "batch_size", minimum=1), as_flag(train, "train")
    drop_last = train if drop_last is None else as_flag(drop_last, "drop_last")
    for name in loader_options.keys() & _MISPLACED_OPTIONS.keys():
        raise TypeError(f"make_loader takes no {name}; {_MISPLACED_OPTIONS[name]}")

    shuffle = loader_options.pop("shuffle", None)
    if sampler is None:
        shuffle = train if shuffle is None else shuffle
        sampler = DistributedShardSampler(
            dataset, shuffle=shuffle, tail="repeat" if train else "uneven"
        )
    elif shuffle:
        raise ValueError("shuffle=True cannot be combined with sampler, which sets the order")
    else:
        _check_sampler(sampler, dataset)
    if train and isinstance(sampler, Sized):
        _check_has_batches(len(sampler), batch_size, drop_last)

    collate = _collate_for(dataset, columns, dtype, loader_options.pop("collate_fn", None))
    if collate.columns is not None and type(dataset) is MindRecordDataset:
        dataset = dataset._narrowed(collate.columns)
    return BatchLoader(
        dataset,
        batch_size,
        sampler=sampler,
        drop_last=drop_last,
        collate_fn=collate,
        **loader_options,
    )


def _check_sampler(sampler: Any, dataset: Sized) -> None:
    if not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must yield indices, not be {reprlib.repr(sampler)}")
    if not isinstance(sampler, DistributedShardSampler):
        return
    sharding = sharding_of(sampler)
    if sharding.size != len(dataset):
        raise ValueError(
            f"sampler was built for {sharding.size} samples, but dataset has {len(dataset)}; "
            "build the sampler from this dataset"
        )
    pads = sampler.tail == "pad" or sharding.options.num_padded > 0
    if pads and not isinstance(dataset, PaddedDataset):
        raise ValueError(
            "sampler yields placeholders (tail='pad' or num_padded), which dataset cannot load; "
            "pass PaddedDataset(dataset)"
        )


def _check_has_batches(num_samples: int, batch_size: int, drop_last: bool) -> None:
    if num_samples == 0:
        raise ValueError("this rank has no samples, so training would have no batches")
    if drop_last and num_samples < batch_size:
        raise ValueError(
            f"this rank has {num_samples} samples, fewer than batch_size={batch_size}, so training "
            "would have no batches; lower batch_size, or pass drop_last=False"
        )


def _collate_for(dataset: Any, columns: Any, dtype: Any, collate_fn: Any) -> Collate:
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function, not {reprlib.repr(collate_fn)}")
    if columns is not None:
        columns = (
            [columns]
            if isinstance(columns, str) or not isinstance(columns, Iterable)
            else list(columns)
        )
        if not columns:
            raise ValueError("columns is empty; name at least one, or pass None for all")
    if isinstance(dtype, Mapping):
        dtype = {name: _as_dtype(value, f"dtype[{name!r}]") for name, value in dtype.items()}
    elif dtype is not None and not (dtype := _as_dtype(dtype, "dtype")).is_floating_point:
        raise ValueError(
            f"dtype={dtype} is not a floating type; to cast a column to it, name the column: "
            f"dtype={{'label': {dtype}}}"
        )

    padded = isinstance(dataset, PaddedDataset)
    names_dtypes = isinstance(dtype, dict) and collate_fn is None
    if (columns is not None or names_dtypes) and len(dataset):
        sample = dataset[0][0] if padded else dataset[0]
        if columns is not None:
            check_names(columns, sample, "columns")
            sample = dict.fromkeys(columns) if isinstance(sample, Mapping) else columns
        if names_dtypes:
            check_names(list(dtype), sample, "dtype")
    return Collate(columns, dtype, collate_fn, padded)


def _as_dtype(value: Any, name: str) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"{name} must be a numeric type such as torch.float16, not {reprlib.repr(value)}"
        )
    return dtype
