"""Who owns which sample."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from torchfedshard._core.arguments import as_client, as_flag, as_int, as_number
from torchfedshard._core.arrays import (
    Array,
    IntArray,
    concatenated_ranges,
    offsets_of,
    read_only,
)
from torchfedshard._core.cluster_index import ClusterIndex, encoding_of, grouping_of
from torchfedshard._core.files import PathLike
from torchfedshard._core.grouping import Encoding, gather
from torchfedshard._core.labels import Labels
from torchfedshard._core.multi_hot import MultiHot, as_labels_or_table
from torchfedshard._core.seeds import as_seed
from torchfedshard.partition._cells import Cells
from torchfedshard.partition._file import fingerprint_of, load_partition, save_partition
from torchfedshard.partition._holdout import (
    choose_held_out,
    choose_held_out_groups,
    with_both_sides,
)
from torchfedshard.partition._index_lists import as_selection, flatten_index_lists, owners_of
from torchfedshard.partition._plot import plot_panel, tabulate
from torchfedshard.partition._report import Summary, summarize, with_classes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Partition(Sequence[IntArray]):
    """An immutable sequence of index arrays, one for each client.

    Get one from a scheme in ``torchfedshard.partition``, or from ``from_indices``.

    Examples:
        >>> shards = Partition.from_indices([[0, 1, 2], [4, 3]])
        >>> shards[1].tolist(), shards.sizes.tolist()
        ([4, 3], [3, 2])
        >>> shards.counts(["a", "a", "b", "b", "b"]).tolist()
        [[2, 1], [0, 2]]
    """

    _indices: IntArray
    _offsets: IntArray
    # Filled on first use. Before Python 3.12, cached_property has a lock that a fork can inherit.
    _digest: str | None = None
    _extent: int | None = None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError(
            "Partition cannot be built directly; use Partition.from_indices(...), or a scheme in "
            "torchfedshard.partition"
        )

    @classmethod
    def from_indices(
        cls,
        x: Iterable[Iterable[int]] | Mapping[Any, Iterable[int]] | ClusterIndex,
        *,
        allow_overlap: bool = False,
    ) -> "Partition":
        """Make a partition from a list of index lists, a dict of them, or a ``ClusterIndex``.

        A dict's clients come in sorted key order, and keys that are all digits sort as numbers.
        The order within a client is kept, and a client may be empty. A ``ClusterIndex`` gives a
        client for each of its keys.

        Args:
            x: The clients' indices. They are copied.
            allow_overlap: Accept an index that is listed more than once.

        Returns:
            A partition with a client for each list.

        Raises:
            ValueError: An index is negative, or is listed twice without ``allow_overlap``.

        Examples:
            >>> Partition.from_indices({"1": [2], "0": [0, 1]}).sizes.tolist()
            [2, 1]
        """
        overlap = as_flag(allow_overlap, "allow_overlap")
        if isinstance(x, ClusterIndex) and len(x):
            _, offsets, order = grouping_of(x)
            return from_flat(order.copy(), offsets.copy(), cls)
        return from_flat(*flatten_index_lists(x, allow_overlap=overlap), cls)

    @classmethod
    def load(cls, path: PathLike) -> "Partition":
        """Read a file that ``save`` wrote.

        Args:
            path: The file.

        Returns:
            A partition equal to the one that was saved.

        Raises:
            ValueError: The file is truncated, damaged, from a newer release, or of another kind.

        Examples:
            >>> Partition.from_indices([[0, 1], [2]]).save("two.npz")
            >>> len(Partition.load("two.npz"))
            2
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
        """A hash of the clients' indices, which is the same for equal partitions on any machine."""
        if self._digest is None:
            self._digest = fingerprint_of(self._indices, self._offsets)
        return self._digest

    def owners(self, n: int) -> IntArray:
        """Return the client of each of a dataset's ``n`` samples, or -1 where it has none.

        Args:
            n: The length of the dataset.

        Raises:
            ValueError: An index is ``n`` or more, or two clients share a sample.

        Examples:
            >>> Partition.from_indices([[3], [0, 1]]).owners(5).tolist()
            [1, 1, -1, 0, -1]
        """
        return owners_of(self._indices, self._sizes, as_int(n, "n"))

    def counts(self, labels: Labels, *, multilabel: bool = False) -> IntArray:
        """Return the clients x labels table of sample counts, with the labels sorted.

        Args:
            labels: One label per sample.
            multilabel: Whether ``labels`` is a samples x labels table of 0 and 1. A sample then
                counts once for each of its labels.

        Raises:
            ValueError: The partition has an index that ``labels`` lacks.

        Examples:
            >>> Partition.from_indices([[0, 1], [2]]).counts(["b", "a", "a"]).tolist()
            [[1, 1], [1, 0]]
        """
        return cells_of(self, as_labels_or_table(labels, multilabel))[1].dense()

    def skew(self, labels: Labels, *, multilabel: bool = False) -> float:
        """Return how far the clients' label mixes are from the overall one, from 0 to 1.

        It is the mean total-variation distance, weighted by the clients' sums in ``counts``.

        Args:
            labels: One label per sample.
            multilabel: Whether ``labels`` is a samples x labels table of 0 and 1.

        Raises:
            ValueError: The partition has an index that ``labels`` lacks.

        Examples:
            >>> Partition.from_indices([[0], [1]]).skew(["a", "b"])
            0.5
        """
        return cells_of(self, as_labels_or_table(labels, multilabel))[1].skew()

    def summary(self, labels: Labels | None = None, *, multilabel: bool = False) -> Summary:
        """Return the client sizes and, with labels, the classes per client and the skew.

        The result prints as a table, and ``dataclasses.asdict`` gives it as plain values.

        Args:
            labels: One label per sample.
            multilabel: Whether ``labels`` is a samples x labels table of 0 and 1.

        Raises:
            ValueError: The partition has an index that ``labels`` lacks.

        Examples:
            >>> summary = Partition.from_indices([[0, 1, 2], [3]]).summary(["a", "a", "b", "b"])
            >>> summary.sizes.max, summary.classes_per_client.min, summary.skew
            (3, 1, 0.25)
        """
        summary = summarize(self._indices, self._sizes, self.fingerprint)
        if labels is None:
            return summary
        checked = as_labels_or_table(labels, multilabel)
        size = len(checked.codes if isinstance(checked, Encoding) else checked)
        return with_classes(summary, cells_of(self, checked)[1], size)

    def plot(
        self,
        labels: Labels,
        *,
        kind: str = "bars",
        normalize: bool = False,
        sort: bool | None = None,
        ax: "Axes | None" = None,
        multilabel: bool = False,
    ) -> "Axes":
        """Draw how much of each class each client has, and return the axes. Needs matplotlib.

        A heat map's colours follow the square root of the counts. With over 1,000 clients or 400
        classes, neighbouring ones are merged into their average. Only in a bar plot, merged classes
        show their sum.

        Args:
            labels: One label per sample.
            kind: ``"bars"``, stacked, or ``"heatmap"``.
            normalize: Show fractions of each client's samples instead of counts.
            sort: Sort the clients by their largest class. By default, if there are over 50.
            ax: Where to draw. By default, in a new pyplot figure.
            multilabel: As in ``counts``.

        Raises:
            ValueError: The partition has an index that ``labels`` lacks.
            ImportError: matplotlib is not installed.

        Examples:
            >>> ax = Partition.from_indices([[0, 1, 2], [3]]).plot(["a", "a", "b", "b"])
            >>> ax.figure.savefig("shards.png")
        """
        keys, cells = cells_of(self, as_labels_or_table(labels, multilabel))
        panel = tabulate(keys, cells, normalize=normalize, sort=sort, multilabel=multilabel)
        return plot_panel(panel, kind, ax)

    def save(self, path: PathLike) -> None:
        """Write one file at exactly ``path``. If that fails, a file already there stays whole.

        A killed process leaves ``.torchfedshard-*.tmp``, which a later save in that folder removes.

        Args:
            path: The file, with any suffix.

        Raises:
            OSError: The file cannot be written. The message has the cause and the path.

        Examples:
            >>> shards = Partition.from_indices([[0, 1, 2], [4, 3]])
            >>> shards.save("shards.npz")
            >>> Partition.load("shards.npz") == shards
            True
        """
        save_partition(self._indices, self._offsets, self.fingerprint, path)

    def split(
        self,
        fraction: float,
        *,
        labels: Labels | None = None,
        groups: Labels | None = None,
        allow_overlap: bool = False,
        seed: int = 0,
    ) -> tuple["Partition", "Partition"]:
        """Return ``(rest, held_out)``, where each client holds out ``fraction`` of its samples.

        Counts are rounded up or down at random, and both parts keep the client's order. Unless
        ``fraction`` is 0 or 1, a client with two or more samples gets some in both parts, and a
        client with one sample keeps it in ``rest``. If several clients hold the same sample, it
        goes into the same part for all of them. That rule takes priority, so such clients meet the
        fraction only on average.

        Args:
            fraction: From 0 to 1.
            labels: One label per sample. If given, each client holds out the fraction of each
                label.
            groups: One id per sample, such as its patient. All samples of a group go into the same
                part, even on different clients. The fraction is then met only as closely as the
                groups allow, and one part of a client may be empty. A group counts towards the
                fraction of the client and the label that have most of its samples.
            allow_overlap: Let a sample that is listed twice go into both parts.
            seed: Picks the samples.

        Raises:
            ValueError: ``fraction`` is outside 0 to 1, or ``labels`` or ``groups`` is too short.

        Examples:
            >>> train, test = Partition.from_indices([range(10), range(10, 30)]).split(0.2)
            >>> train.sizes.tolist(), test.sizes.tolist()
            ([8, 16], [2, 4])
        """
        fraction = as_number(fraction, "fraction", minimum=0, maximum=1)
        codes = None if labels is None else encode_members(self, labels).codes
        allow_overlap, seed = as_flag(allow_overlap, "allow_overlap"), as_seed(seed)
        if groups is None:
            held_out = choose_held_out(self._offsets, codes, fraction, seed)
            ids = np.arange(len(held_out)) if allow_overlap else self._indices
            if np.isin(ids[held_out], ids[~held_out]).any():
                held_out = choose_held_out_groups(self._offsets, ids, codes, fraction, seed)
            if 0 < fraction < 1:
                held_out = with_both_sides(self._offsets, ids, held_out, seed)
        else:
            ids = at_members(self, encoding_of(groups, "groups").codes, "groups")
            held_out = choose_held_out_groups(self._offsets, ids, codes, fraction, seed)
        offsets = offsets_of(held_out)[self._offsets]
        return (
            from_flat(self._indices[~held_out], self._offsets - offsets, type(self)),
            from_flat(self._indices[held_out], offsets, type(self)),
        )

    @overload
    def __getitem__(self, client: int) -> IntArray: ...
    @overload
    def __getitem__(self, client: slice | list[int] | range | Array) -> "Partition": ...
    def __getitem__(self, client: object) -> "IntArray | Partition":
        """Return a client's indices as a read-only view, or a partition of some of the clients.

        To select several clients, pass a slice, a list of their numbers, or a mask. The new
        partition numbers them from 0.
        """
        if isinstance(client, slice | list | range) or getattr(client, "ndim", 0) > 0:
            chosen = as_selection(client, len(self))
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
        return int(self.fingerprint[:15], 16)

    def __repr__(self) -> str:
        smallest, largest = int(self._sizes.min()), int(self._sizes.max())
        sizes = f"{smallest:,}" if smallest == largest else f"{smallest:,} to {largest:,}"
        return f"Partition({len(self):,} clients, {len(self._indices):,} samples, {sizes} each)"

    def __getstate__(self) -> tuple[IntArray, IntArray]:
        return self._indices, self._offsets

    def __setstate__(self, state: tuple[IntArray, IntArray]) -> None:
        self._indices, self._offsets = map(read_only, state)
        self._sizes = read_only(np.diff(self._offsets))


def from_flat(indices: IntArray, offsets: IntArray, cls: type[Partition] = Partition) -> Partition:
    """Take over arrays that are already checked."""
    partition = object.__new__(cls)
    partition.__setstate__((indices, offsets))
    return partition


def extent_of(partition: Partition) -> int:
    """Return the length of the shortest dataset that has all the indices."""
    if partition._extent is None:
        partition._extent = int(partition.indices.max(initial=-1)) + 1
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
    keys, codes = encoding_of(labels)
    return Encoding(keys, at_members(partition, codes, "labels"))


def cells_of(partition: Partition, labels: Encoding | MultiHot) -> tuple[Array, Cells]:
    """Return the sorted distinct labels, and each client's counts of them."""
    if isinstance(labels, Encoding):
        codes = at_members(partition, labels.codes, "labels")
        return labels.keys, Cells.tally(codes, partition.offsets, len(labels.keys))
    sizes = at_members(partition, labels.sizes, "labels")
    places = concatenated_ranges(labels.offsets[partition.indices], sizes)
    offsets = offsets_of(sizes)[partition.offsets]
    keys = np.arange(labels.num_labels)
    return keys, Cells.tally(labels.columns[places], offsets, len(keys))


def as_partition(value: object, name: str = "partition") -> Partition:
    if isinstance(value, Partition):
        return value
    if hasattr(value, "apply") and hasattr(value, "num_moved"):  # An Exchange, from a later layer.
        remedy = "pass its .apply(), which is the partition after the exchange"
    elif isinstance(value, ClusterIndex):
        remedy = "split it with a scheme, or pass Partition.from_indices(index)"
    else:
        remedy = "wrap index lists in Partition.from_indices(...)"
    raise TypeError(f"{name} must be a Partition, not {type(value).__name__}; {remedy}")
