"""What ``preprocess`` does to the items and labels of every split."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.types import DType
from torchfedshard.preprocessing._splits import Split

_VALUES_AT_ONCE = 2**18


class ChunkedArray(NamedTuple):
    """An array that is made a few rows at a time."""

    dtype: DType
    shape: tuple[int, ...]
    chunks: Iterable[Array]

    @classmethod
    def of(cls, array: Array) -> "ChunkedArray":
        return cls(array.dtype, array.shape, [array])

    def joined(self) -> Array:
        array, filled = np.empty(self.shape, self.dtype), 0
        for chunk in self.chunks:
            array[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return array


@dataclass(frozen=True, eq=False)
class Conversion:
    flatten: bool
    value_range: tuple[float, float] | None
    one_hot: bool
    classes: Array

    def check(self, split: Split) -> None:
        """Raise if the split's labels or values do not fit."""
        if self.one_hot and len(unknown := np.setdiff1d(split.labels, self.classes)):
            raise ValueError(
                f"{split.name} has the label {unknown[0].item()!r}, which no training sample has, "
                "so one_hot has no column for it; leave it out with keep_labels"
            )
        if (value_range := self.range_of(split)) is None or value_range != self.value_range:
            return
        extremes = [(chunk.min(), chunk.max()) for chunk in item_chunks(split) if chunk.size]
        if not extremes:
            return
        (low, high), least, most = value_range, np.min(extremes), np.max(extremes)
        if not low <= least <= most <= high:
            raise ValueError(
                f"{split.name} has values from {least} to {most}, outside value_range=({low:g}, "
                f"{high:g}); pass their range, or value_range=None to leave them alone"
            )

    def range_of(self, split: Split) -> tuple[float, float] | None:
        """Return the values that become 0 and 1. Pixels are never divided by 255 twice."""
        return (0, 1) if split.is_scaled and self.value_range == (0, 255) else self.value_range

    def items(self, split: Split) -> ChunkedArray:
        shape = split.items.shape[1:]
        if self.flatten:
            shape = (math.prod(shape),)
        unscaled = split.items.dtype.newbyteorder("=")
        value_range = self.range_of(split)
        dtype = unscaled if value_range is None else np.dtype(np.float32)
        chunks = (
            np.ascontiguousarray(_scaled(chunk, value_range), dtype).reshape(len(chunk), *shape)
            for chunk in item_chunks(split)
        )
        return ChunkedArray(dtype, (len(split.rows), *shape), chunks)

    def labels(self, split: Split) -> ChunkedArray:
        if not self.one_hot:
            return ChunkedArray.of(split.labels)
        chunks = (
            (labels[:, None] == self.classes).astype(np.float32)
            for labels in _chunks_of(split.labels, len(self.classes))
        )
        return ChunkedArray(np.dtype(np.float32), (len(split.labels), len(self.classes)), chunks)


def _scaled(chunk: Array, value_range: tuple[float, float] | None) -> Array:
    if value_range is None:
        return chunk
    low, high = value_range
    scaled = chunk.astype(np.float64)
    scaled -= low
    scaled /= high - low
    return scaled


def item_chunks(split: Split) -> Iterator[Array]:
    """Yield the split's items, a few at a time."""
    return (split.items[rows] for rows in _chunks_of(split.rows, math.prod(split.items.shape[1:])))


def _chunks_of(array: Array, values_per_row: int) -> Iterator[Array]:
    step = max(1, _VALUES_AT_ONCE // max(1, values_per_row))
    return (array[start : start + step] for start in range(0, len(array), step))
