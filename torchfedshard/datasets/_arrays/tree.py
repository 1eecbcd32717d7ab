"""Columns nested in tuples, lists and dicts: the shape that samples and batches share."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from torchfedshard._core.arrays import Array
from torchfedshard._formats.files.columns import PerSample

Column: TypeAlias = torch.Tensor | Array | Sequence[object]
"""One part of several samples, with an item for each sample."""
Batch: TypeAlias = Column | Sequence["Batch"] | Mapping[Any, "Batch"]
"""A column, or columns nested in tuples, lists and dicts."""


def is_text(value: Any) -> bool:
    """Whether this is a batch's column of strings, and not a list of further columns."""
    if not (isinstance(value, (list, tuple)) and value and isinstance(value[0], (str, bytes))):
        return False
    return all(isinstance(item, (str, bytes)) for item in value)


def rebuilt(container: Any, parts: Any) -> Any:
    """Return a container of the same kind, with ``parts`` in place of its values."""
    if isinstance(container, Mapping):
        return dict(zip(container, parts, strict=True))
    if hasattr(container, "_fields"):
        return type(container)(*parts)
    return tuple(parts) if isinstance(container, tuple) else list(parts)


def refilled(container: Any, parts: list[Any]) -> Any:
    """Like ``rebuilt``, but keeps the class of a mapping that a ``collate_fn`` returned."""
    if type(container) is dict or not isinstance(container, MutableMapping):
        return rebuilt(container, parts)
    duplicate = copy.copy(container)
    duplicate.update(zip(container, parts, strict=True))
    return duplicate


def with_item(container: Any, key: object, item: object) -> Any:
    """Return a copy of a sample or a batch with another item at this key or position."""
    if type(container) is tuple and key == 0:  # The usual case.
        return item, *container[1:]
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return refilled(container, [item if at == key else old for at, old in items])


def parts_of(value: Any) -> Any:
    """Return a container's values, or ``None`` for a column."""
    if isinstance(value, (list, tuple)):
        return None if type(value) is PerSample or is_text(value) else value
    return value.values() if isinstance(value, Mapping) else None


def map_columns(function: Callable[[Any], Any], value: Any) -> Any:
    parts = parts_of(value)
    if parts is None:
        return function(value)
    return rebuilt(value, [map_columns(function, part) for part in parts])


def named_columns(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each column with the expression that leads to it from ``name``."""
    parts = parts_of(value)
    if parts is None:
        yield name, value
        return
    keys = value if isinstance(value, Mapping) else range(len(value))
    for key, part in zip(keys, parts, strict=True):
        yield from named_columns(part, f"{name}[{key!r}]")


def samples_of(batch: Any) -> list[Any]:
    """Split a batch into its samples."""
    return list(zip_columns(batch))


def zip_columns(value: Any) -> Iterator[Any]:
    """Yield one row after another, each with the structure of ``value``."""
    parts = parts_of(value)
    if parts is None:
        column: Iterable[Any] = value
        return iter(column)
    rows = zip(*map(zip_columns, parts), strict=True)
    return rows if type(value) is tuple else map(partial(rebuilt, value), rows)
