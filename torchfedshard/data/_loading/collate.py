"""Turns a batch's samples into what the training loop gets."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard.data._structure import is_text, named_columns, parts_of, rebuilt

_ONLY_TENSORS = frozenset([torch.Tensor])


@dataclass(frozen=True)
class Collate:
    """Picks columns, collates, and casts. It is a class so that spawned workers can load it."""

    columns: list[Any] | None
    dtype: torch.dtype | dict[Any, torch.dtype] | None
    collate_fn: Callable[[list[Any]], Any] | None
    padded: bool
    """Each sample comes as ``(sample, is_real)``."""

    def __call__(self, samples: list[Any]) -> Any:
        if self.columns is not None:
            samples = [self._picked(sample) for sample in samples]
        return self._cast((self.collate_fn or _collated)(samples))

    def finish(self, batch: Any) -> Any:
        """Give a batch that was read whole the form that its samples would be collated to."""
        return self._cast(_as_collated(batch if self.columns is None else self._picked(batch)))

    def _cast(self, batch: Any) -> Any:
        if self.dtype is None:
            return batch
        if isinstance(self.dtype, torch.dtype):
            return _cast(batch, self.dtype, floats_only=True)
        if self.padded and isinstance(batch, list | tuple) and len(batch) == 2:
            return rebuilt(batch, [_cast_named(batch[0], self.dtype), batch[1]])
        return _cast_named(batch, self.dtype)

    def _picked(self, sample: Any) -> Any:
        assert self.columns is not None
        if self.padded:
            return pick(sample[0], self.columns), sample[1]
        return pick(sample, self.columns)


def pick(sample: Any, columns: list[Any]) -> Any:
    if isinstance(sample, Mapping):
        return {name: sample[name] for name in columns}
    return tuple(sample[position] for position in columns)


def check_names(names: Sequence[Any], sample: Any, argument: str) -> None:
    """Raise unless each name is a key of a dict sample, or a position in a tuple sample."""
    if not isinstance(sample, Mapping | tuple | list):
        raise ValueError(
            f"{argument} names {list(names)}, but a sample is one {type(sample).__name__}, not a "
            "dict or tuple of columns"
        )
    present = list(sample if isinstance(sample, Mapping) else range(len(sample)))
    for name in names:
        if name not in present:
            raise ValueError(f"{argument} has {name!r}, but the columns are {present}")


def _as_collated(batch: Any) -> Any:
    """Give a batch that was read whole the very types that ``default_collate`` gives."""
    if type(batch) is tuple and _ONLY_TENSORS.issuperset(map(type, batch)):
        return list(batch)  # The usual case, where the checks below would show in an epoch's time.
    if type(batch) is torch.Tensor:
        return batch
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch)
    parts = parts_of(batch)
    if parts is None:
        return list(batch) if is_text(batch) else batch
    if isinstance(batch, Mapping):
        return {name: _as_collated(part) for name, part in batch.items()}
    parts = [tuple(part) if is_text(part) else _as_collated(part) for part in parts]
    return type(batch)(*parts) if hasattr(batch, "_fields") else parts


def _collated(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except RuntimeError as error:
        if difference := _first_difference(samples):
            raise ValueError(
                f"the samples are ragged: {difference}, so they cannot be stacked; pass a "
                "collate_fn that pads them, or leave that column out with columns=[...]"
            ) from error
        raise


def _first_difference(samples: list[Any]) -> str | None:
    def shapes_of(sample: Any) -> dict[str, tuple[int, ...]]:
        columns = named_columns(sample, "sample")
        return {name: tuple(getattr(value, "shape", ())) for name, value in columns}

    first = shapes_of(samples[0])
    for shapes in map(shapes_of, samples[1:]):
        for name in first | shapes:
            if name not in first or name not in shapes:
                return f"only some have {name}"
            if first[name] != shapes[name]:
                return f"{name} has the shapes {first[name]} and {shapes[name]} in one batch"
    return None


def _cast_named(batch: Any, dtypes: dict[Any, torch.dtype]) -> Any:
    check_names(list(dtypes), batch, "dtype")
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    return _refilled(
        batch,
        [
            _cast(part, dtypes[name], floats_only=False) if name in dtypes else part
            for name, part in items
        ],
    )


def _cast(value: Any, dtype: torch.dtype, *, floats_only: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in ("f" if floats_only else "biuf"):
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() or not floats_only else value
    if (parts := parts_of(value)) is not None:
        return _refilled(value, [_cast(part, dtype, floats_only=floats_only) for part in parts])
    if not floats_only and is_text(value):
        raise TypeError(f"dtype asks for a column of strings as {dtype}; name only numbers")
    return value


def _refilled(container: Any, parts: list[Any]) -> Any:
    """Like ``rebuilt``, but keeps the class of a mapping that a ``collate_fn`` returned."""
    if type(container) is dict or not isinstance(container, MutableMapping):
        return rebuilt(container, parts)
    duplicate = copy.copy(container)
    duplicate.update(zip(container, parts, strict=True))
    return duplicate
