"""The positions of the samples of each label."""

from collections.abc import Iterator

import numpy as np

from torchfedshard._core.arguments import as_int, plain_scalar
from torchfedshard._core.arrays import Array, IntArray, read_only
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.types import Label, SupportsArray


class ClusterIndex:
    """Groups sample positions by label, in one stable native pass.

    Args:
        labels: One label per sample: integers, whole-valued floats, bools or strings, in a list,
            array, tensor or column.
        num_threads: By default the usable CPUs, divided among the ranks on this machine.

    Raises:
        ValueError: A label is missing or a fraction, or the labels mix types.

    Examples:
        >>> index = ClusterIndex(["dog", "cat", "dog", "dog"])
        >>> list(index), index.counts.tolist()
        (['cat', 'dog'], [1, 3])
        >>> index["dog"].tolist()
        [0, 2, 3]
        >>> [part.tolist() for part in index.extract("dog", 2)]
        [[0, 2], [1, 3]]
    """

    def __init__(self, labels: Labels, *, num_threads: int | None = None) -> None:
        self.__setstate__(group(as_labels(labels), num_threads))

    @property
    def keys(self) -> Array:
        """The distinct labels, sorted."""
        return self._keys

    @property
    def counts(self) -> IntArray:
        """How many samples each of ``keys`` has."""
        return self._counts

    def take(self, key: Label | SupportsArray, n: int) -> IntArray:
        """Return the first ``n`` positions of ``key``, or all it has; none for an absent key.

        Args:
            key: A label.
            n: The most positions to take.

        Examples:
            >>> ClusterIndex([5, 7, 5, 5]).take(5, 2).tolist()
            [0, 2]
        """
        return (self[key] if key in self else self._order[:0])[: as_int(n, "n")]

    def extract(self, key: Label | SupportsArray, n: int) -> tuple[IntArray, IntArray]:
        """Return ``take(key, n)`` and all other positions, both ascending.

        Args:
            key: A label.
            n: The most positions to take.
        """
        taken = self.take(key, n)
        remains = np.ones(len(self._order), dtype=np.bool_)
        remains[taken] = False
        return taken, np.flatnonzero(remains)

    def __getitem__(self, key: Label | SupportsArray) -> IntArray:
        """Return the positions of ``key``, ascending, as a read-only view."""
        place = self._places[plain_scalar(key)]
        return self._order[self._offsets[place] : self._offsets[place + 1]]

    def __contains__(self, key: Label | SupportsArray) -> bool:
        return plain_scalar(key) in self._places

    def __iter__(self) -> Iterator[Label]:
        yield from self._keys.tolist()

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"ClusterIndex({len(self._order):,} samples, {len(self):,} keys)"

    def __getstate__(self) -> tuple[Array, IntArray, IntArray]:
        return self._keys, self._offsets, self._order

    def __setstate__(self, state: tuple[Array, IntArray, IntArray]) -> None:
        self._keys, self._offsets, self._order = map(read_only, state)
        self._counts = read_only(np.diff(self._offsets))

    @lazy_property
    def _places(self) -> dict[Label, int]:
        return {key: place for place, key in enumerate(self)}
