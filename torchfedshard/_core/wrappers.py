"""Finds the datasets that a wrapper holds."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

CONTAINERS = (list, tuple, dict)
FEW_PARTS = 64
"""A longer list holds samples, unless it begins with a torch dataset."""


def datasets_within(dataset: Any, stop: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Yield ``dataset`` and each dataset that it holds at any depth, as attributes or in lists.

    Args:
        dataset: Any dataset.
        stop: Says which datasets are yielded but not looked into.
    """
    seen, pending = set(), [dataset]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            yield current
            if not stop(current):
                pending += reversed(list(datasets_among(attributes_of(current), depth=2)))


def attributes_of(holder: Any) -> list[Any]:
    kind = type(holder)
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    values = [*getattr(holder, "__dict__", {}).values()]
    return values + [getattr(holder, name, None) for name in slots if not name.startswith("__")]


def datasets_among(values: Any, depth: int) -> Iterator[Any]:
    torch_dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
    for value in values:
        if isinstance(value, CONTAINERS) and not isinstance(value, torch_dataset):
            parts = value.values() if isinstance(value, dict) else value
            if depth and (len(parts) <= FEW_PARTS or isinstance(next(iter(parts)), torch_dataset)):
                yield from datasets_among(parts, depth - 1)
        elif is_indexed(type(value)) and not isinstance(value, str | bytes):
            yield value


def is_indexed(kind: type) -> bool:
    # Not hasattr, to which a mock's class would answer by making another mock, without end.
    return any("__getitem__" in vars(base) for base in kind.__mro__)
