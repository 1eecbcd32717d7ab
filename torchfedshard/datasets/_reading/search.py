"""Finds every dataset that a dataset holds, also in the attributes of a user's class.

The description stops at a user's class, since it cannot know which rows that class reads. This
search goes on, for the jobs that need no rows: calling ``set_epoch``, or finding a silo's result.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

from torch.utils.data import Dataset

from torchfedshard.datasets._reading.readers import has_reader, is_users_class
from torchfedshard.datasets._reading.wrappers import wrapper_of

_FEW_PARTS = 64
"""A longer list is taken to hold samples, unless it begins with a torch dataset."""
_MAX_NESTING = 2
"""How deep the search goes into lists of lists."""


def datasets_within(
    dataset: object, stop: Callable[[object], bool] = lambda _: False
) -> Iterator[object]:
    """Yield ``dataset``, and once each the datasets that it holds at any depth, outermost first.

    Args:
        dataset: Any dataset.
        stop: Returns true for a dataset that should be yielded, but not searched for inner
            datasets.
    """
    seen, pending = set(), [dataset]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            yield current
            if not stop(current):
                pending += reversed(_held_by(current))


def _held_by(dataset: object) -> list[object]:
    wrapper = wrapper_of(dataset)
    held: list[object] = [] if wrapper is None else list(wrapper.inner())
    if is_users_class(dataset) or (wrapper is None and not has_reader(type(dataset))):
        held += _datasets_among(_attributes_of(dataset), _MAX_NESTING)
    return held


def _attributes_of(holder: object) -> list[object]:
    slots = [name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ())]
    values = list(getattr(holder, "__dict__", {}).values())
    return values + [getattr(holder, name, None) for name in slots if not name.startswith("__")]


def _datasets_among(values: Iterable[object], nesting: int) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple | dict) and not isinstance(value, Dataset):
            parts: Collection[object] = value.values() if isinstance(value, dict) else value
            if nesting and (len(parts) <= _FEW_PARTS or isinstance(next(iter(parts)), Dataset)):
                yield from _datasets_among(parts, nesting - 1)
        elif _has_getitem(type(value)) and not isinstance(value, str | bytes):
            yield value


def _has_getitem(kind: type) -> bool:
    # With hasattr, the class of a mock would answer by making another mock, without end.
    return any("__getitem__" in vars(base) for base in kind.__mro__)
