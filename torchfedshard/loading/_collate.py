"""Turns a batch's samples into what the training loop gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard._formats.files.columns import PerSample
from torchfedshard.datasets._arrays.collation import RAGGED_REMEDY, as_collated
from torchfedshard.datasets._arrays.forms import Fields, collated_as, with_plain_lists
from torchfedshard.datasets._arrays.tree import is_text, parts_of, rebuilt, refilled


@dataclass(frozen=True)
class Collate:
    """Picks columns, collates, and casts. It is a class so that spawned workers can load it."""

    columns: list[Any] | None = None
    dtype: torch.dtype | dict[Any, torch.dtype] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    padded: bool = False
    """Each sample comes as ``(sample, is_real)``."""
    ragged_remedy: str = RAGGED_REMEDY
    form: Fields | None = None
    """The declared types of the dataset's columns, if it has any. It is set anew for each pass."""
    marks_lists: bool = False
    """Whether a column with a Python value for each sample stays a ``PerSample``."""

    def with_form(self, form: Fields | None) -> "Collate":
        if form is not None and self.columns is not None:
            form = form._replace(lacking=form.lacking & set(self.columns))
        return self if form == self.form else replace(self, form=form)

    def __call__(self, samples: list[Any]) -> Any:
        if self.columns is not None:
            samples = [self._picked(sample) for sample in samples]
        if self.collate_fn is not None:
            return self._cast(self.collate_fn(samples))
        return self._unmarked(self._cast(collated_as(self.form, samples, self.ragged_remedy)))

    def finish(self, batch: Any) -> Any:
        """Give a batch that was read whole the form that its samples would be collated to."""
        picked = batch if self.columns is None else self._picked(batch)
        return self._unmarked(self._cast(as_collated(picked)))

    def _unmarked(self, batch: Any) -> Any:
        return batch if self.form is None or self.marks_lists else with_plain_lists(batch)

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
        inner = sample[0] if self.padded else sample
        if self.form is not None and self.form.lacking and isinstance(inner, dict):
            inner = dict.fromkeys(self.form.lacking) | inner
        picked = pick(inner, self.columns)
        return (picked, sample[1]) if self.padded else picked


def as_collate(collate_fn: Any) -> Collate:
    """Wrap a ``collate_fn``, unless a framework has passed on the ``Collate`` of a loader."""
    if isinstance(collate_fn, Collate):
        return collate_fn
    return Collate(collate_fn=None if collate_fn is default_collate else collate_fn)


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


def _cast_named(batch: Any, dtypes: dict[Any, torch.dtype]) -> Any:
    check_names(list(dtypes), batch, "dtype")
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    return refilled(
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
        return refilled(value, [_cast(part, dtype, floats_only=floats_only) for part in parts])
    if not floats_only and is_text(value):
        raise TypeError(f"dtype asks for a column of strings as {dtype}; name only numbers")
    if isinstance(value, PerSample):
        if not floats_only and not all(isinstance(it, torch.Tensor | None) for it in value):
            raise TypeError(
                f"dtype asks for a column as {dtype}, but that column has nulls or is not numbers, "
                "so it is a list in a batch; convert it in a TransformedDataset"
            )
        return PerSample(_cast(item, dtype, floats_only=floats_only) for item in value)
    return value
