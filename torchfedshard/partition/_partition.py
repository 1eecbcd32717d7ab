"""Who owns which sample."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from torchfedshard._core.arguments import as_client, as_flag, as_number
from torchfedshard._core.arrays import (
    Array,
    IntArray,
    concatenated_ranges,
    offsets_of,
    read_only,
)
from torchfedshard._core.files import PathLike
from torchfedshard._core.grouping import Encoding, encode, gather
from torchfedshard._core.labels import Labels, as_labels
from torchfedshard._core.seeds import as_seed
from torchfedshard.partition._cells import Cells
from torchfedshard.partition._file import fingerprint_of, load_partition, save_partition
from torchfedshard.partition._holdout import choose_held_out
from torchfedshard.partition._index_lists import flatten_index_lists
from torchfedshard.partition._plot import plot_panel, tabulate
from torchfedshard.partition._report import Summary, summarize, with_classes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Partition(Sequence[IntArray]):
    """An immutable sequence of index arrays, one for each client.

    Get one from a scheme in :mod:`torchfedshard.partition`, or from :meth:`from_indices`.

    Example:
        >>> shards = Partition.from_indices([[0, 1, 2], [4, 3]])
        >>> shards[1].tolist(), shards.sizes.tolist()
        ([4, 3], [3, 2])
        >>> shards.counts(["a", "a", "b", "b", "b"]).tolist()
        [[2, 1], [0, 2]]
    """

    _indices: IntArray
    _offsets: IntArray

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("use Partition.from_indices(...), or a scheme in torchfedshard.partition")

    @classmethod
    def from_indices(
        cls, x: Iterable[Any] | Mapping[Any, Any], *, allow_overlap: bool = False
    ) -> "Partition":
        """Make a partition from a list of index lists, or a dict of them.

        A dict's clients come in sorted key order, and keys that are all digits sort as numbers.
        The order within a client is kept, and a client may be empty.

        Args:
            x: The clients' indices. They are copied.
            allow_overlap: Accept an index that is listed more than once.
        """
        overlap = as_flag(allow_overlap, "allow_overlap")
        return from_flat(*flatten_index_lists(x, allow_overlap=overlap), cls)

    @classmethod
    def load(cls, path: PathLike) -> "Partition":
        """Read a file that :meth:`save` wrote.

        Raises:
            ValueError: The file is truncated, damaged, from a newer release, or of another kind.
        """
        return from_flat(*load_partition(path), cls)

    @property
    def indices(self) -> IntArray:
        """All clients' indices end to end, read-only."""
        return self._indices

    @property
    def offsets(self) -> IntArray:
        """Client ``c`` has ``indices[offsets[c]:offsets[c + 1]]``. Read-only."""
        return self._offsets

    @property
    def sizes(self) -> IntArray:
        """How many samples each client has."""
        return self._sizes

    @property
    def fingerprint(self) -> str:
        """A digest of the clients and their order: equal partitions have the same, everywhere."""
        return self._digest

    def counts(self, labels: Labels) -> IntArray:
        """Return the clients x labels table of sample counts, with the labels sorted."""
        return cells_of(self, labels)[1].dense()

    def skew(self, labels: Labels) -> float:
        """Return how far the clients' label mixes are from the overall one, from 0 to 1.

        It is the mean total-variation distance, weighted by client size.
        """
        return cells_of(self, labels)[1].skew()

    def summary(self, labels: Labels | None = None) -> Summary:
        """Return the client sizes and, with labels, the classes per client and the skew.

        The result prints as a table, and ``dataclasses.asdict`` gives it as plain values.

        Example:
            >>> summary = Partition.from_indices([[0, 1, 2], [3]]).summary(["a", "a", "b", "b"])
            >>> summary.sizes.max, summary.classes_per_client.min, summary.skew
            (3, 1, 0.25)
        """
        summary = summarize(self._indices, self._sizes, self.fingerprint)
        if labels is None:
            return summary
        labels = as_labels(labels)
        return with_classes(summary, cells_of(self, labels)[1], len(labels))

    def plot(
        self,
        labels: Labels,
        *,
        kind: str = "bars",
        normalize: bool = False,
        sort: bool | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw how much of each class each client has, and return the axes. Needs matplotlib.

        Args:
            labels: One label per sample.
            kind: ``"bars"``, stacked, or ``"heatmap"``.
            normalize: Show shares of each client's samples instead of counts.
            sort: Sort the clients by their largest class. By default, if there are over 50.
            ax: Where to draw. By default, in a new pyplot figure.

        Example:
            >>> ax = Partition.from_indices([[0, 1, 2], [3]]).plot(["a", "a", "b", "b"])
            >>> ax.figure.savefig("shards.png")
        """
        panel = tabulate(*cells_of(self, labels), normalize=normalize, sort=sort)
        return plot_panel(panel, kind, ax)

    def save(self, path: PathLike) -> None:
        """Write one file at exactly ``path``. If that fails, a file already there stays whole.

        Example:
            >>> shards = Partition.from_indices([[0, 1, 2], [4, 3]])
            >>> shards.save("shards.npz")
            >>> Partition.load("shards.npz") == shards
            True
        """
        save_partition(self._indices, self._offsets, self.fingerprint, path)

    def split(
        self, fraction: float, *, labels: Labels | None = None, seed: int = 0
    ) -> tuple["Partition", "Partition"]:
        """Return ``(rest, held_out)``, where each client holds out ``fraction`` of its samples.

        Counts are rounded up or down at random, and both parts keep the client's order.

        Args:
            fraction: From 0 to 1.
            labels: If given, the fraction holds for each label of each client.
            seed: Picks the samples.

        Example:
            >>> train, test = Partition.from_indices([range(10), range(10, 30)]).split(0.2)
            >>> train.sizes.tolist(), test.sizes.tolist()
            ([8, 16], [2, 4])
        """
        fraction = as_number(fraction, "fraction", minimum=0, maximum=1)
        codes = None if labels is None else encode_members(self, labels).codes
        held_out = choose_held_out(self._offsets, codes, fraction, as_seed(seed))
        offsets = offsets_of(held_out)[self._offsets]
        return (
            from_flat(self._indices[~held_out], self._offsets - offsets, type(self)),
            from_flat(self._indices[held_out], offsets, type(self)),
        )

    @overload
    def __getitem__(self, client: int) -> IntArray: ...
    @overload
    def __getitem__(self, client: slice) -> "Partition": ...
    def __getitem__(self, client: int | slice) -> "IntArray | Partition":
        """Return a client's indices as a read-only view, or a slice of the clients."""
        if isinstance(client, slice):
            chosen = np.arange(len(self), dtype=np.int64)[client]
            if len(chosen) == 0:
                raise ValueError(f"{client} selects none of the {len(self)} clients")
            return from_flat(members_of(self, chosen), offsets_of(self._sizes[chosen]), type(self))
        number = as_client(client, len(self))
        return self._indices[self._offsets[number] : self._offsets[number + 1]]

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[IntArray]:
        return (self._indices[start:stop] for start, stop in pairwise(self._offsets.tolist()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Partition):
            return NotImplemented
        return np.array_equal(self._offsets, other._offsets) and np.array_equal(
            self._indices, other._indices
        )

    def __hash__(self) -> int:
        return int(self._digest[:15], 16)

    def __repr__(self) -> str:
        smallest, largest = int(self._sizes.min()), int(self._sizes.max())
        sizes = f"{smallest:,}" if smallest == largest else f"{smallest:,} to {largest:,}"
        return f"Partition({len(self):,} clients, {len(self._indices):,} samples, {sizes} each)"

    def __getstate__(self) -> tuple[IntArray, IntArray]:
        return self._indices, self._offsets

    def __setstate__(self, state: tuple[IntArray, IntArray]) -> None:
        self._indices, self._offsets = map(read_only, state)
        self._sizes = read_only(np.diff(self._offsets))

    @cached_property
    def _digest(self) -> str:
        return fingerprint_of(self._indices, self._offsets)

    @cached_property
    def _extent(self) -> int:
        return int(self._indices.max(initial=-1)) + 1


def from_flat(indices: IntArray, offsets: IntArray, cls: type[Partition] = Partition) -> Partition:
    """Take over arrays that are already checked."""
    partition = object.__new__(cls)
    partition.__setstate__((indices, offsets))
    return partition


def extent_of(partition: Partition) -> int:
    """Return the length of the shortest dataset that has all the indices."""
    return partition._extent


def members_of(partition: Partition, clients: IntArray) -> IntArray:
    """Return these clients' indices end to end."""
    if len(clients) == 1:
        return partition[int(clients[0])]
    places = concatenated_ranges(partition.offsets[clients], partition.sizes[clients])
    return gather(partition.indices, places)


def at_members(partition: Partition, values: Array, name: str) -> Array:
    """Look up one value per sample for each client's members in turn."""
    try:
        return gather(values, partition.indices)
    except IndexError:
        raise ValueError(
            f"{name} has {len(values)} entries, but the partition has the index "
            f"{extent_of(partition) - 1}; pass one entry for each sample of the whole dataset"
        ) from None


def encode_members(partition: Partition, labels: Labels) -> Encoding:
    keys, codes = encode(as_labels(labels))
    return Encoding(keys, at_members(partition, codes, "labels"))


def cells_of(partition: Partition, labels: Labels) -> tuple[Array, Cells]:
    """Return the sorted distinct labels, and each client's counts of them."""
    keys, codes = encode_members(partition, labels)
    return keys, Cells.tally(codes, partition.offsets, len(keys))


def as_partition(value: Any, name: str = "partition") -> Partition:
    if not isinstance(value, Partition):
        raise TypeError(
            f"{name} must be a Partition, not {type(value).__name__}; "
            "wrap index lists in Partition.from_indices(...)"
        )
    return value
