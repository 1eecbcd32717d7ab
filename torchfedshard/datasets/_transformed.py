"""A dataset that transforms another's samples as they are read."""

import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._arrays.tree import refilled
from torchfedshard.datasets._reading.annotations import refuse_ignored, refuse_left_behind
from torchfedshard.datasets._reading.wrappers import Wrapper, describes
from torchfedshard.images._fuse import fuse, is_worth_fusing, unwrapped

Key = str | int
"""The name of an item in a dict sample, or its position in a tuple."""


class TransformedDataset(Dataset[Any]):
    """Transforms each sample of ``dataset`` as it is read, so every read has its own random draws.

    It is the way to augment an ``ArrayDataset``, a ``FileDataset`` or a silo's result. Samplers,
    ``labels_of`` and a silo's private mask see through it. A transform of torchvision's runs as
    under ``fuse``.

    Args:
        dataset: A map-style dataset.
        transform: Gets the first item of a tuple, as in torchvision's datasets, and any other
            sample whole.
        column: The position or the key of the item that ``transform`` gets instead. With several,
            such as ``(0, 1)`` for an image and its mask, ``transform`` gets them as the arguments
            of one call, and returns as many items.

    Raises:
        TypeError: ``dataset`` is not map-style, or ``transform`` is not callable.
        ValueError: A sample is read that has no such ``column``, or whose mask or boxes would not
            be transformed with its image.

    Examples:
        >>> TransformedDataset([("ant", 0), ("bee", 1)], str.upper)[1]
        ('BEE', 1)
        >>> TransformedDataset([{"text": "ant", "label": 0}], len, column="text")[0]
        {'text': 3, 'label': 0}
        >>> TransformedDataset([("ant", "bee", 0)], lambda a, b: (b, a), column=(0, 1))[0]
        ('bee', 'ant', 0)
    """

    _fused: tuple[object, Callable[..., object]] | None = None
    """The transform as it was last seen, and what runs in its place."""

    def __init__(
        self,
        dataset: MapDataset[Any],
        transform: Callable[..., object],
        column: Key | Sequence[Key] | None = None,
    ) -> None:
        check_map_style(dataset)
        if not callable(transform):
            raise TypeError(f"transform must be a function, not {reprlib.repr(transform)}")
        self.dataset, self.transform, self.column = dataset, transform, _as_column(column)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        # A slice would give some datasets' batch, and all its samples the same draw.
        return self._transformed(self.dataset[as_int(index, "index", minimum=-MAX_INDEX)])

    def __iter__(self) -> Iterator[Any]:
        # Python's default would take an IndexError inside the transform for the end.
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        column = "" if self.column is None else f", column={self.column!r}"
        return f"TransformedDataset({reprlib.repr(self.dataset)}, {self.transform!r}{column})"

    def _fused_transform(self) -> Callable[..., object]:
        transform = self.transform
        if self._fused is None or self._fused[0] is not transform:  # The user may replace it.
            self._fused = transform, fuse(transform) if is_worth_fusing(transform) else transform
        return self._fused[1]

    def _transformed(self, sample: Any) -> object:
        transform = self._fused_transform()
        if (keys := transformed_keys(self, sample)) is None:
            return transform(sample)
        if self.column is None:
            refuse_left_behind(sample)
        inputs = [sample[key] for key in keys]
        outputs = transform(*inputs)
        if len(keys) == 1:
            changed = {keys[0]: outputs}
        elif isinstance(outputs, tuple | list) and len(outputs) == len(keys):
            refuse_ignored(unwrapped(transform), keys, inputs, outputs)
            changed = dict(zip(keys, outputs, strict=True))
        else:
            raise ValueError(
                f"column is {self.column!r}, so transform must return a tuple of {len(keys)} "
                f"items, not {reprlib.repr(outputs)}"
            )
        items = sample.items() if isinstance(sample, Mapping) else enumerate(sample)
        return refilled(sample, [changed.get(key, item) for key, item in items])


def transformed_keys(dataset: TransformedDataset, sample: object) -> list[Key] | None:
    """Return the keys or positions of what the transform gets, or ``None`` for the whole sample."""
    column = dataset.column
    if column is None:
        return [0] if isinstance(sample, tuple) and sample else None
    if not isinstance(column, tuple):
        return [_key_of(column, sample)]
    keys = [_key_of(each, sample) for each in column]
    if len(set(keys)) < len(keys):
        raise ValueError(f"column is {column!r}, which names an item twice; name each one once")
    return keys


def _key_of(column: Key, sample: object) -> Key:
    if isinstance(sample, Mapping):
        if column in sample:
            return column
        present = list(sample)
    elif isinstance(sample, tuple | list):
        if isinstance(column, int) and -len(sample) <= column < len(sample):
            return column % len(sample)
        present = list(getattr(sample, "_fields", range(len(sample))))
        if column in present:
            return present.index(column)
    else:
        raise ValueError(
            f"column is {column!r}, but a sample is one {type(sample).__name__}, not a dict or "
            "tuple of columns; leave column out"
        )
    raise ValueError(f"column is {column!r}, but a sample's columns are {reprlib.repr(present)}")


def _as_column(column: object) -> Key | tuple[Key, ...] | None:
    def as_key(key: object) -> Key:
        return key if isinstance(key, str) else as_int(key, "column", minimum=-MAX_INDEX)

    if not isinstance(column, tuple | list):
        return None if column is None else as_key(column)
    if not column:
        raise ValueError("column is empty; name at least one, or leave it out")
    return tuple(map(as_key, column))


@describes(TransformedDataset)
class TransformedWrapper(Wrapper):
    changes_samples = runs_users_code = True
    dataset: TransformedDataset

    def apply(self, sample: object, index: int) -> object:
        return self.dataset._transformed(sample)

    def changed_keys(self, sample: object) -> Collection[object] | None:
        return transformed_keys(self.dataset, sample)
