"""Checks the arguments that say how a loader reads its dataset, and collates the samples."""

import inspect
import multiprocessing
import reprlib
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, TypeAlias, cast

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
"""For each class that can skip columns, the function that narrows a dataset to some columns."""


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
    """Return the user's ``options`` for ``DataLoader``, with ``columns`` and ``dtype`` applied."""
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


def _collate_for(
    dataset: MapDataset[object],
    columns: Columns,
    dtype: DTypes,
    collate_fn: Callable[[list[object]], object] | None,
) -> Collate:
    """Check ``columns`` and ``dtype`` against a sample, and return what applies them."""
    names, dtypes, padded = _as_names(columns), _as_dtypes(dtype), describe(dataset).is_padded
    # A collate_fn may rename the columns, so the names in dtype are then checked in each batch.
    cast_names = list(dtypes) if isinstance(dtypes, dict) and collate_fn is None else None
    if (names is not None or cast_names is not None) and len(dataset):
        sample = _example_of(dataset, padded)
        if names is not None:
            check_names(names, sample, "columns")
            sample = dict.fromkeys(names) if isinstance(sample, Mapping) else names
        if cast_names is not None:
            check_names(cast_names, sample, "dtype")
    return Collate(names, dtypes, None if collate_fn is default_collate else collate_fn, padded)


def _example_of(dataset: MapDataset[object], padded: bool) -> object:
    """Return something that has the columns of a sample."""
    if type(dataset) is _file_dataset.FileDataset:  # Reading sample 0 would load a whole block.
        return dict.fromkeys(dataset.columns)
    return cast(tuple[object, bool], dataset[0])[0] if padded else dataset[0]


def _as_names(columns: Columns) -> list[str | int] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        return [columns]
    if not (names := list(columns)):
        raise ValueError("columns is empty; name at least one, or pass None for all")
    return names


def _as_dtypes(dtype: DTypes) -> torch.dtype | dict[str | int, torch.dtype] | None:
    if dtype is None:
        return None
    if isinstance(dtype, Mapping):
        return {name: _as_dtype(value, f"dtype[{name!r}]") for name, value in dtype.items()}
    if not (for_all := _as_dtype(dtype, "dtype")).is_floating_point:
        raise ValueError(
            f"dtype={for_all} is not a floating type; to cast a column to it, name the column: "
            f"dtype={{'label': {for_all}}}"
        )
    return for_all


def _as_dtype(value: object, name: str) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"{name} must be a numeric type such as torch.float16, not {reprlib.repr(value)}"
        )
    return dtype
