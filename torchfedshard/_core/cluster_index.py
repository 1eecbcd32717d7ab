"""The positions of the samples of each label."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from torchfedshard._core.arguments import as_int, plain_scalar
from torchfedshard._core.arrays import Array, IntArray, read_only
from torchfedshard._core.grouping import Encoding, Grouping, code_type, encode, group
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.lazy import lazy_property
from torchfedshard._core.types import Label, SupportsArray


class ClusterIndex:
    """Groups sample positions by label, in one stable native pass.

    Pass it wherever labels go, such as to a partition scheme, ``plan_exchange`` or ``balance=``.
    The results are the same as with the plain labels, but the labels are grouped only once.
    Iterating over the index yields the distinct labels, as with a dict, whereas
    ``np.asarray(index)`` gives the label of each sample.

    Args:
        labels: One label per sample: integers, whole-valued floats, bools or strings, in a list,
            array, tensor or column.
        num_threads: How many threads group the labels. By default, the usable CPUs are divided
            among the ranks on this machine.

    Raises:
        ValueError: A label is missing or has a fractional part, or the labels mix types.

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
        self.__setstate__(grouping_of(labels, num_threads=num_threads))

    @property
    def keys(self) -> Array:
        """The distinct labels, sorted."""
        return self._keys

    @property
    def counts(self) -> IntArray:
        """How many samples each of ``keys`` has."""
        return self._counts

    def take(self, key: Label | SupportsArray, n: int) -> IntArray:
        """Return up to ``n`` positions of ``key``, from the first. An absent key has none.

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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a ClusterIndex does not keep its labels, so they must be copied")
        return np.asarray(self._keys[self._codes], dtype)

    def __repr__(self) -> str:
        return f"ClusterIndex({len(self._order):,} samples, {len(self):,} keys)"

    def __getstate__(self) -> tuple[Array, IntArray, IntArray]:
        return self._keys, self._offsets, self._order

    def __setstate__(self, state: tuple[Array, IntArray, IntArray]) -> None:
        self._keys, self._offsets, self._order = map(read_only, state)
        self._counts = read_only(np.diff(self._offsets))

    @lazy_property
    def _codes(self) -> Array:
        numbers = np.arange(len(self), dtype=code_type(len(self)))
        codes = np.empty(len(self._order), numbers.dtype)
        codes[self._order] = np.repeat(numbers, self._counts)
        return read_only(codes)

    @lazy_property
    def _places(self) -> dict[Label, int]:
        return {key: place for place, key in enumerate(self)}


def grouping_of(labels: Labels, name: str = "labels", num_threads: int | None = None) -> Grouping:
    """Check and group labels, unless a ``ClusterIndex`` has. The arrays may be read-only."""
    if isinstance(labels, ClusterIndex):
        return Grouping(labels._keys, labels._offsets, labels._order)
    return group(as_labels(labels, name), num_threads)


def encoding_of(labels: Labels, name: str = "labels") -> Encoding:
    """Like ``grouping_of``, for the code of each sample's label."""
    if isinstance(labels, ClusterIndex):
        return Encoding(labels._keys, labels._codes)
    return encode(as_labels(labels, name))
