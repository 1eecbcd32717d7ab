"""Columns nested in tuples, lists and dicts: the shape that samples and batches share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def is_text(value: Any) -> bool:
    """Whether this is a batch's column of strings, which is a sequence but no container."""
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


def parts_of(value: Any) -> Any:
    """Return a container's values, or ``None`` for a column."""
    if isinstance(value, (list, tuple)):
        return None if is_text(value) else value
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
    parts = parts_of(batch)
    if parts is None:
        return list(batch)
    rows = zip(*map(samples_of, parts), strict=True)
    return list(rows) if type(batch) is tuple else [rebuilt(batch, row) for row in rows]
