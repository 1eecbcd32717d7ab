"""Checks the arguments of our loaders, and turns them into those of ``DataLoader``."""

import inspect
import multiprocessing
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from torchfedshard._core.arguments import as_flag, as_int, check_map_style
from torchfedshard._core.wrappers import datasets_within
from torchfedshard._distributed.ranks import Group, ranks_of_reader
from torchfedshard.datasets import _file_dataset, _mindrecord_dataset
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.tree import named_columns
from torchfedshard.datasets._padded import PaddedDataset
from torchfedshard.loading._collate import Collate, as_collate, check_names
from torchfedshard.sampling._sampler import (
    DistributedShardSampler,
    is_ours,
    sharding_of,
    without_repeats,
)
from torchfedshard.sampling._token_sampler import batches_without_repeats

_SAMPLER_OPTIONS = set(inspect.signature(DistributedShardSampler).parameters) - {
    "shuffle",
    "drop_last",
}
_NARROWED: dict[type, Callable[[Any, list[Any]], Any]] = {
    _file_dataset.FileDataset: _file_dataset.narrowed,
    _mindrecord_dataset.MindRecordDataset: _mindrecord_dataset.narrowed,
}
"""For datasets that read less when they are asked for fewer columns."""


def loader_arguments(
    dataset: Any,
    train: bool,
    seed: int | None,
    columns: Any,
    dtype: Any,
    group: Group,
    options: dict[str, Any],
) -> dict[str, Any]:
    """``options`` are those of ``DataLoader``, as the user gave them."""
    check_map_style(dataset)
    for name in options.keys() & _SAMPLER_OPTIONS:
        raise TypeError(
            f"a loader takes no {name}; pass sampler=DistributedShardSampler(dataset, {name}=...)"
        )
    shuffle, sampler = options.pop("shuffle", None), options["sampler"]
    options["drop_last"] = drop_last = as_flag(options["drop_last"] or False, "drop_last")
    if (batch_sampler := options["batch_sampler"]) is not None:
        # DataLoader's own defaults pass, since frameworks rebuild a loader with them.
        if options["batch_size"] not in (None, 1) or sampler is not None or shuffle or drop_last:
            raise ValueError(
                "batch_sampler sets the batches, so it cannot be combined with batch_size, "
                "sampler, shuffle or drop_last; leave those out"
            )
        _check_sampler(getattr(batch_sampler, "sampler", ()), dataset, group)
        batch_sampler = batch_sampler if train else batches_without_repeats(batch_sampler)
        options |= {"batch_size": 1, "batch_sampler": batch_sampler}
    else:
        batch_size = as_int(options["batch_size"], "batch_size", minimum=1)
        if sampler is None:
            sampler = DistributedShardSampler(
                dataset,
                shuffle=train if shuffle is None else shuffle,
                seed=seed or 0,
                tail=None if train else "uneven",
                group=group,
            )
        elif shuffle:
            raise ValueError("shuffle=True cannot be combined with sampler, which sets the order")
        else:
            _check_sampler(sampler, dataset, group)
        if train and isinstance(sampler, Sized):
            _check_has_batches(len(sampler), batch_size, drop_last)
        elif is_ours(sampler):
            sampler = without_repeats(sampler)
        options |= {"batch_size": batch_size, "sampler": sampler}

    if (options.get("num_workers") or options.get("pin_memory")) and (
        device := _device_of(dataset)
    ):
        _refuse_forked_workers(options, device)
        options["pin_memory"] = False  # Only host memory can be pinned.

    collate = _collate_for(dataset, columns, dtype, options.get("collate_fn"))
    if collate.columns is not None and (narrowed := _NARROWED.get(type(dataset))):
        dataset = narrowed(dataset, collate.columns)
    return options | {"dataset": dataset, "collate_fn": collate}


def _check_sampler(sampler: Any, dataset: Sized, group: Group) -> None:
    if not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must yield indices, not be {reprlib.repr(sampler)}")
    if not isinstance(sampler, DistributedShardSampler):
        if group is not None:
            raise ValueError("group applies only to a DistributedShardSampler; leave it out")
        return
    ranks = sampler.rank, sampler.num_replicas
    if group is not None and ranks != ranks_of_reader(None, None, group)[:2]:
        raise ValueError("sampler does not split the samples among group; give the sampler group=")
    sharding = sharding_of(sampler)
    pads = sampler.tail == "pad" or sharding.options.num_padded > 0
    # A schedule knows only how far its partition's indices reach.
    needs_only_its_indices = isinstance(sampler.dataset, int) and sampler.clients is not None
    size = sharding.data.size
    if size != len(dataset) and not (needs_only_its_indices and size < len(dataset) and not pads):
        raise ValueError(
            f"sampler was built for {size} samples, but dataset has {len(dataset)}; "
            "build the sampler from this dataset"
        )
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
            "would have no batches; lower batch_size, or leave drop_last out"
        )


def _device_of(dataset: Any) -> torch.device | None:
    """Return the device of the dataset's arrays, if any is off the host."""
    for part in datasets_within(dataset, lambda each: isinstance(each, ArrayDataset)):
        if isinstance(part, ArrayDataset | TensorDataset):
            data = part.data if isinstance(part, ArrayDataset) else part.tensors
            for _, column in named_columns(data, "data"):
                if isinstance(column, torch.Tensor) and not column.is_cpu:
                    return column.device
    return None


def _refuse_forked_workers(options: dict[str, Any], device: torch.device) -> None:
    context = options.get("multiprocessing_context") or multiprocessing
    method = context if isinstance(context, str) else context.get_start_method(allow_none=True)
    if (
        options.get("num_workers")
        and (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    ):
        raise ValueError(
            f"dataset has arrays on {device}, which the forked processes of "
            f"num_workers={options['num_workers']} cannot read; leave num_workers out, and the "
            "batches are gathered on that device"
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
        if type(dataset) is _file_dataset.FileDataset:  # Sample 0 would cost a whole block.
            sample: Any = dict.fromkeys(dataset.columns)
        else:
            sample = dataset[0][0] if padded else dataset[0]
        if columns is not None:
            check_names(columns, sample, "columns")
            sample = dict.fromkeys(columns) if isinstance(sample, Mapping) else columns
        if names_dtypes:
            check_names(list(dtype), sample, "dtype")
    if columns is None and dtype is None:
        return as_collate(collate_fn)
    return Collate(columns, dtype, None if collate_fn is default_collate else collate_fn, padded)


def _as_dtype(value: Any, name: str) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"{name} must be a numeric type such as torch.float16, not {reprlib.repr(value)}"
        )
    return dtype
