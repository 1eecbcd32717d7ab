"""A dataset that transforms another's samples as they are read."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset

from torchfedshard._core.arguments import as_int, check_map_style
from torchfedshard._core.arrays import MAX_INDEX
from torchfedshard.datasets._arrays.indices import Rows
from torchfedshard.datasets._arrays.tree import refilled
from torchfedshard.datasets._reading.readers import WrapperReader, reads


class TransformedDataset(Dataset[Any]):
    """Transforms each sample of ``dataset`` as it is read, so every read has its own random draws.

    It is the way to augment an ``ArrayDataset``, a ``FileDataset`` or a silo's result. Samplers,
    ``labels_of`` and a silo's private mask see through it.

    Args:
        dataset: A map-style dataset.
        transform: Gets the first item of a tuple, as in torchvision's datasets, and any other
            sample whole.
        column: The position or the key of the item that ``transform`` gets instead.

    Raises:
        TypeError: ``dataset`` is not map-style, or ``transform`` is not callable.
        ValueError: A sample is read that has no such ``column``.

    Examples:
        >>> TransformedDataset([("ant", 0), ("bee", 1)], str.upper)[1]
        ('BEE', 1)
        >>> TransformedDataset([{"text": "ant", "label": 0}], len, column="text")[0]
        {'text': 3, 'label': 0}
    """

    def __init__(
        self, dataset: Any, transform: Callable[[Any], Any], column: str | int | None = None
    ) -> None:
        check_map_style(dataset)
        if not callable(transform):
            raise TypeError(f"transform must be a function, not {reprlib.repr(transform)}")
        if column is not None and not isinstance(column, str):
            column = as_int(column, "column", minimum=-MAX_INDEX)
        self.dataset, self.transform, self.column = dataset, transform, column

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

    def _transformed(self, sample: Any) -> Any:
        if (key := transformed_key(self, sample)) is None:
            return self.transform(sample)
        items = sample.items() if isinstance(sample, Mapping) else enumerate(sample)
        return refilled(sample, [self.transform(it) if at == key else it for at, it in items])


def transformed_key(dataset: TransformedDataset, sample: Any) -> Any:
    """Return the key or position of what the transform gets, or ``None`` for the whole sample."""
    column = dataset.column
    if column is None:
        return 0 if isinstance(sample, tuple) and sample else None
    if isinstance(sample, Mapping):
        present = list(sample)
        if column in sample:
            return column
    elif isinstance(sample, tuple | list):
        present = list(getattr(sample, "_fields", range(len(sample))))
        if isinstance(column, int) and -len(sample) <= column < len(sample):
            return column % len(sample)
        if column in present:
            return present.index(column)
    else:
        raise ValueError(
            f"column is {column!r}, but a sample is one {type(sample).__name__}, not a dict or "
            "tuple of columns; leave column out"
        )
    raise ValueError(f"column is {column!r}, but a sample's columns are {reprlib.repr(present)}")


@reads(TransformedDataset)
class TransformedReader(WrapperReader):
    def samples(self, rows: Rows) -> list[Any]:
        if self.inner.draws():  # Its draws and the transform's take turns, as in a stock loader.
            return super().samples(rows)
        return [self.dataset._transformed(sample) for sample in self.inner.samples(rows)]

    def draws(self) -> bool:
        return True
