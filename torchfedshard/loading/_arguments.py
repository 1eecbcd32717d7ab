"""Checks the arguments that say how a loader reads its dataset, and collates the samples."""

import inspect
import multiprocessing
import reprlib
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import TensorDataset, default_collate

from torchfedshard._core.types import MapDataset
from torchfedshard.datasets import _file_dataset, _mindrecord_dataset
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.tree import named_columns
from torchfedshard.datasets._reading.description import describe
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.loading._collate import Collate, as_collate, check_names
from torchfedshard.sampling._sampler import DistributedShardSampler

Columns: TypeAlias = str | int | Iterable[str | int] | None
DType: TypeAlias = torch.dtype | DTypeLike
DTypes: TypeAlias = DType | Mapping[str | int, DType] | None

_SAMPLER_OPTIONS = set(inspect.signature(DistributedShardSampler).parameters)
_NARROWED: dict[type, Callable[[Any, list[Any]], Any]] = {
    _file_dataset.FileDataset: _file_dataset.narrowed,
    _mindrecord_dataset.MindRecordDataset: _mindrecord_dataset.narrowed,
}
"""For datasets that read less when they are asked for fewer columns."""


def refuse_sampler_options(options: Mapping[str, object]) -> None:
    """Raise if a loader was given an argument that only a sampler takes."""
    if names := sorted(options.keys() & _SAMPLER_OPTIONS):
        raise TypeError(
            f"a loader takes no {names[0]}; pass "
            f"sampler=DistributedShardSampler(dataset, {names[0]}=...)"
        )


def reading_arguments(
    dataset: MapDataset[object], columns: Columns, dtype: DTypes, options: dict[str, Any]
) -> dict[str, Any]:
    """Return ``DataLoader``'s arguments about reading, of which ``options`` are the user's."""
    if options["num_workers"] or options["pin_memory"]:
        device = _device_of(dataset)
        if device is not None:
            _refuse_forked_workers(
                options["multiprocessing_context"], options["num_workers"], device
            )
            options["pin_memory"] = False  # Only host memory can be pinned.

    collate_fn = options["collate_fn"]
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function, not {reprlib.repr(collate_fn)}")
    if columns is not None or dtype is not None:
        collate_fn = _collate_for(dataset, columns, dtype, collate_fn)
    kept = as_collate(collate_fn).columns
    if kept is not None and (narrowed := _NARROWED.get(type(dataset))):
        dataset = narrowed(dataset, kept)
    return options | {"dataset": dataset, "collate_fn": collate_fn}


def _device_of(dataset: object) -> torch.device | None:
    """Return the device of the dataset's arrays, if any is off the host."""
    for part in datasets_within(dataset):
        if isinstance(part, ArrayDataset | TensorDataset):
            data = part.data if isinstance(part, ArrayDataset) else part.tensors
            for _, column in named_columns(data, "data"):
                if isinstance(column, torch.Tensor) and not column.is_cpu:
                    return column.device
    return None


def _refuse_forked_workers(
    context: BaseContext | str | None, num_workers: int, device: torch.device
) -> None:
    if isinstance(context, str):
        method: str | None = context
    else:
        method = (context or multiprocessing).get_start_method(allow_none=True)
    if num_workers and (method or multiprocessing.get_all_start_methods()[0]) == "fork":
        raise ValueError(
            f"dataset has arrays on {device}, which the forked processes of "
            f"num_workers={num_workers} cannot read; leave num_workers out, and the "
            "batches are gathered on that device"
        )


def _collate_for(dataset: Any, columns: Any, dtype: Any, collate_fn: Any) -> Collate:
    """Check ``columns`` and ``dtype`` against a sample, and return what applies them."""
    if columns is not None:
        is_single = isinstance(columns, str) or not isinstance(columns, Iterable)
        columns = [columns] if is_single else list(columns)
        if not columns:
            raise ValueError("columns is empty; name at least one, or pass None for all")
    if isinstance(dtype, Mapping):
        dtype = {name: _as_dtype(value, f"dtype[{name!r}]") for name, value in dtype.items()}
    elif dtype is not None and not (dtype := _as_dtype(dtype, "dtype")).is_floating_point:
        raise ValueError(
            f"dtype={dtype} is not a floating type; to cast a column to it, name the column: "
            f"dtype={{'label': {dtype}}}"
        )

    padded = describe(dataset).is_padded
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
    return Collate(columns, dtype, None if collate_fn is default_collate else collate_fn, padded)


def _as_dtype(value: object, name: str) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"{name} must be a numeric type such as torch.float16, not {reprlib.repr(value)}"
        )
    return dtype
