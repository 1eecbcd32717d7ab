"""Collates samples by their columns' declared types, so that all batches have one structure.

A *form* says what a column of the files becomes in a batch: a tensor, a list or a dict. A transform
may put something else under a column's name, such as a decoded image in place of its bytes. torch's
``default_collate`` then collates that column.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from torchfedshard._formats.files.columns import ColumnType, Numbers, Objects, PerSample, Struct
from torchfedshard.datasets._arrays.collation import collated
from torchfedshard.datasets._arrays.gather import as_tensor

_NUMBER_CLASSES = (bool, int, float, np.bool_, np.number)
_COLLATED_BY_TORCH = (*_NUMBER_CLASSES, list, tuple, Mapping, torch.Tensor, np.ndarray)


class Stacked(NamedTuple):
    """The column is one tensor in a batch."""

    dtype: np.dtype[Any]
    ndim: int
    stored: frozenset[np.dtype[Any]]
    """The dtypes that samples have. The parts of a ``ConcatDataset`` may differ in it."""


class Listed(NamedTuple):
    """The column is a list in a batch, with an item for each sample."""

    classes: frozenset[type]
    """The classes that the files' values may have, among those that torch would collate."""


class Fields(NamedTuple):
    """The column is a dict of columns in a batch. A whole sample has this form."""

    forms: dict[str, "Form | None"]
    """A column without a form is collated by torch."""
    lacking: frozenset[str] = frozenset()
    """The keys that some part of a ``ConcatDataset`` lacks. Every batch has them."""


Form = Stacked | Listed | Fields


def form_of(column: ColumnType) -> Form:
    if isinstance(column, Objects):
        return Listed(column.classes)
    form: Form
    if isinstance(column, Struct):
        form = fields_of(column)
    else:
        assert isinstance(column, Numbers)
        form = Stacked(column.dtype, column.ndim, frozenset([column.dtype]))
    return _as_listed(form) if column.optional else form


def fields_of(struct: Struct) -> Fields:
    return Fields({name: form_of(column) for name, column in struct.fields.items()})


def after_transform(fields: Fields, changed: Collection[object]) -> Fields:
    """Return the form of samples once a transform has replaced the values under these keys."""
    forms = dict(fields.forms)
    for name, form in fields.forms.items():
        if name in changed and not isinstance(form, Fields):
            # Lists stay lists, because torch would transpose them.
            forms[name] = Listed(form.classes & {list}) if isinstance(form, Listed) else None
    return fields._replace(forms=forms)


def merged_fields(first: Fields, second: Fields) -> Fields:
    """Return the form of samples that come from two datasets."""
    if first == second:
        return first
    forms: dict[str, Form | None] = {}
    lacking = first.forms.keys() ^ second.forms.keys()
    for name in first.forms | second.forms:
        form = _merged(first.forms.get(name), second.forms.get(name))
        is_float = isinstance(form, Stacked) and form.ndim == 0 and form.dtype.kind == "f"
        forms[name] = _as_listed(form) if form and name in lacking and not is_float else form
    return Fields(forms, first.lacking | second.lacking | lacking)


def collated_as(form: Form | None, values: Sequence[Any], remedy: str, name: str = "sample") -> Any:
    """Return the batch of ``values``, in which each listed column is a ``PerSample``.

    If the values are ragged, the error calls them ``name``, and ends in ``remedy``.
    """
    classes = set(map(type, values))
    if form is None or not classes:
        return collated(values, remedy, name)
    if isinstance(form, Listed):
        if not any(issubclass(each, _COLLATED_BY_TORCH) for each in classes - form.classes):
            return PerSample(values)
    elif isinstance(form, Stacked):
        if (dtype := _dtype_of_numbers(form, classes)) is not None:
            return _stacked_numbers(values, classes, dtype, name)
        if NoneType in classes:  # A sample has come from another silo, whose files have nulls.
            return PerSample(values)
        if classes == {np.ndarray, torch.Tensor}:  # An old silo store holds arrays.
            values = [torch.as_tensor(each) for each in values]
        if len(form.stored) > 1 and classes == {torch.Tensor}:
            values = [_widened(form, tensor, name) for tensor in values]
    elif classes == {dict}:
        return _collated_dicts(form, values, remedy, name)
    elif classes == {tuple} and len(set(map(len, values))) == 1:
        # A PaddedDataset, or a transform, has put each sample's dict into a tuple.
        parts = enumerate(zip(*values, strict=True))
        return [collated_as(form, part, remedy, f"{name}[{at}]") for at, part in parts]
    return collated(values, remedy, name)


def conformed(value: Any, form: Form | None) -> Any:
    """Give a sample from other files, such as another silo's, the keys and types of ``form``.

    A store from release 0.1.0 has NumPy arrays for lists of numbers, and no keys for nulls.
    """
    if isinstance(form, Fields) and type(value) is dict:
        known = {key: conformed(value.get(key), it) for key, it in form.forms.items()}
        return known | {key: item for key, item in value.items() if key not in known}
    if isinstance(form, Listed) and form.classes == {list}:
        return _without_arrays(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or form is None:
        return value
    if isinstance(form, Stacked) and (value.size == 0 or np.can_cast(value.dtype, form.dtype)):
        value = value.astype(form.dtype)
    return as_tensor(value)


def with_plain_lists(batch: Any) -> Any:
    """Return a batch from ``collated_as`` as the user gets it, with no ``PerSample``."""
    kind = type(batch)
    if kind is dict:
        return {name: with_plain_lists(column) for name, column in batch.items()}
    if kind is list:
        return [with_plain_lists(part) for part in batch]
    return list(batch) if kind is PerSample else batch


def _without_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_arrays(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _collated_dicts(form: Fields, dicts: Sequence[dict[Any, Any]], remedy: str, name: str) -> Any:
    keys = dicts[0].keys()
    if form.lacking or any(each.keys() != keys for each in dicts):
        present = dict.fromkeys(key for each in dicts for key in each)
        known = {key: None for key in form.forms if key in present or key in form.lacking}
        keys = (known | present).keys()
    batch = {}
    for key in keys:
        column, inner = [each.get(key) for each in dicts], form.forms.get(key)
        if inner is None and not all(key in each for each in dicts):
            raise ValueError(
                f"only some samples have {name}[{key!r}]; give that key to all samples, or to none"
            )
        batch[key] = collated_as(inner, column, remedy, f"{name}[{key!r}]")
    return batch


def _dtype_of_numbers(form: Stacked, classes: set[type]) -> np.dtype[Any] | None:
    """Return the dtype for single numbers of these classes, or ``None`` if they are not that."""
    numbers = classes - {NoneType}
    if form.ndim > 0 or not all(issubclass(each, _NUMBER_CLASSES) for each in numbers):
        return None
    dtypes = {_dtype_of(each) for each in numbers}
    dtype = form.dtype if dtypes <= form.stored else np.result_type(*dtypes)
    return dtype if dtype.kind == "f" or (dtype.kind in "biu" and numbers == classes) else None


def _dtype_of(number_class: type) -> np.dtype[Any]:
    return np.dtype(np.int64 if number_class is int else number_class)


def _stacked_numbers(
    values: Sequence[Any], classes: set[type], dtype: np.dtype[Any], name: str
) -> torch.Tensor:
    numbers = np.array(values, dtype)  # NumPy turns None into NaN.
    if dtype.kind == "f" and any(issubclass(each, int | np.integer) for each in classes):
        pairs = zip(values, numbers.tolist(), strict=True)
        if any(isinstance(old, int | np.integer) and int(old) != new for old, new in pairs):
            raise _inexact_error(name)
    return as_tensor(numbers)


def _widened(form: Stacked, tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Cast the numbers of one part of a ``ConcatDataset`` to the dtype of all the parts."""
    if tensor.dtype not in map(_torch_dtype, form.stored):
        return tensor
    wider = tensor.to(_torch_dtype(form.dtype))
    if not tensor.is_floating_point() and not torch.equal(wider.to(tensor.dtype), tensor):
        raise _inexact_error(name)
    return wider


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype


def _inexact_error(name: str) -> ValueError:
    return ValueError(
        f"{name} has floats, and also an integer that would lose digits as a float; give the "
        "column one type in all the datasets"
    )


def _merged(first: Form | None, second: Form | None) -> Form | None:
    if first is None or second is None:
        return first or second
    if isinstance(first, Fields) and isinstance(second, Fields):
        return merged_fields(first, second)
    if isinstance(first, Stacked) and isinstance(second, Stacked) and first.ndim == second.ndim:
        dtype = np.promote_types(first.dtype, second.dtype)
        return Stacked(dtype, first.ndim, first.stored | second.stored)
    return Listed(_as_listed(first).classes | _as_listed(second).classes)


def _as_listed(form: Form) -> Listed:
    if isinstance(form, Listed):
        return form
    if isinstance(form, Fields):
        return Listed(frozenset([dict]))
    if form.ndim > 0:
        return Listed(frozenset([torch.Tensor]))
    python_classes = (type(dtype.type().item()) for dtype in form.stored)
    return Listed(frozenset([*python_classes, *(dtype.type for dtype in form.stored)]))
