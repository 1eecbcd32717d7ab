"""Finds room in a file between the samples that are still in use."""

import math

import numpy as np

from torchfedshard._core.arrays import IntArray

_CLASSES_PER_DOUBLING = 8


class FreeSpace:
    """Gives each sample about the smallest gap that holds it, or else the end of the file."""

    def __init__(self, starts: IntArray, lengths: IntArray) -> None:
        order = np.argsort(starts)
        starts, ends = starts[order], np.append(0, (starts + lengths)[order])
        self._end, sizes = int(ends[-1]), starts - ends[:-1]
        self._gaps: list[list[tuple[int, int]]] = []
        for start, size in zip(
            ends[:-1][sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True
        ):
            self._add(start, size)

    def take(self, length: int) -> int:
        """Return the offset of ``length`` bytes that are now in use."""
        for gaps in self._gaps[_size_class(length) :]:
            if gaps and gaps[-1][1] >= length:
                start, size = gaps.pop()
                if size > length:
                    self._add(start + length, size - length)
                return start
        self._end += length
        return self._end - length

    def _add(self, start: int, size: int) -> None:
        size_class = _size_class(size)
        self._gaps += [[] for _ in range(size_class + 1 - len(self._gaps))]
        self._gaps[size_class].append((start, size))


def _size_class(size: int) -> int:
    return int(math.log2(size) * _CLASSES_PER_DOUBLING)
