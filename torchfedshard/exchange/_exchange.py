"""How many samples of each cluster go from which client to which."""

from dataclasses import dataclass
from typing import Literal

from torchfedshard._core.arguments import as_flag
from torchfedshard._core.arrays import FloatArray, IntArray, read_only, sums_by
from torchfedshard._core.labels import Labels
from torchfedshard._core.types import Mask, Numbers
from torchfedshard.exchange._dry_run import aligned, before_and_after, held_after, round_time
from torchfedshard.exchange._features import as_features
from torchfedshard.exchange._holdings import Holdings, as_uplink
from torchfedshard.exchange._moves import checked_moves, transition_moves
from torchfedshard.exchange._routing import partition_after, pool_of
from torchfedshard.exchange._transition import as_rounding
from torchfedshard.partition._partition import Partition


@dataclass(frozen=True, eq=False)
class PlanNotes:
    """What the planner knows about its plan. Earlier pickles lack the fields with defaults."""

    skew_bound: float
    binding_limit: str
    downlink: FloatArray | float = 0.0
    compute: FloatArray | None = None


class Exchange:
    """A movement of samples between the clients of a partition.

    Get one from ``from_transition``, ``from_moves`` or ``plan_exchange``. A *cluster* is the
    samples that have one label, such as a class or a k-means id. Cluster ``k`` is the k-th distinct
    label in sorted order, or ``keys[k]`` if you pass ``keys``.

    Examples:
        >>> shards = Partition.from_indices([[0, 1, 2, 3], [4, 5]])
        >>> exchange = Exchange.from_moves(shards, [7, 7, 7, 7, 9, 9], [(0, 1, 0, 2), (1, 0, 1, 1)])
        >>> [members.tolist() for members in exchange.apply()]
        [[2, 3, 4], [5, 0, 1]]
    """

    _holdings: Holdings
    _moves: IntArray
    _offers: IntArray
    _uplink: FloatArray
    _notes: PlanNotes | None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError(
            "Exchange cannot be built directly; use Exchange.from_transition, Exchange.from_moves "
            "or plan_exchange"
        )

    @classmethod
    def from_moves(
        cls,
        partition: Partition,
        clusters: Labels,
        moves: Numbers,
        *,
        uplink: Numbers | None = None,
        private: Mask | None = None,
        keys: Labels | None = None,
    ) -> "Exchange":
        """Make an exchange from integer rows of (sender, receiver, cluster number, count).

        Args:
            partition: Who holds which sample now.
            clusters: The cluster of each sample of the dataset.
            moves: The rows, in any order. Rows for the same route and cluster add up.
            uplink: The seconds that each client takes to send one sample; 1 by default.
            private: A boolean mask of the samples that never leave their client.
            keys: The label of each cluster, in the order of the cluster numbers. Pass it if some
                cluster has no sample.

        Returns:
            The exchange, which has not been applied.

        Raises:
            ValueError: A client sends to itself, or sends more samples than it holds that are not
                private.

        Examples:
            >>> shards = Partition.from_indices([[0, 1], [2]])
            >>> Exchange.from_moves(shards, [0, 0, 0], [(0, 1, 0, 1)]).apply().sizes.tolist()
            [1, 2]
        """
        holdings = Holdings.of(partition, clusters, keys, private)
        return exchange_of(holdings, checked_moves(moves, holdings), uplink, cls=cls)

    @classmethod
    def from_transition(
        cls,
        partition: Partition,
        clusters: Labels,
        transition: Numbers,
        *,
        rounding: Literal["floor", "even"] = "even",
        uplink: Numbers | None = None,
        keys: Labels | None = None,
    ) -> "Exchange":
        """Make an exchange from fractions.

        Args:
            partition: Who holds which sample now.
            clusters: The cluster of each sample of the dataset.
            transition: ``transition[d][k][j]`` is the fraction of client ``d``'s cluster ``k`` that
                goes to client ``j``. Samples that are not sent stay, and ``transition[d][k][d]`` is
                the fraction that client ``d`` offers to the ``pool``. A row may sum to at most 1.
                An excess of up to 1e-6 is accepted, and is taken from the last receivers.
            rounding: ``"even"`` rounds each count up or down, so that each client's total, and the
                pool's, is within one sample of the exact amount. ``"floor"`` takes
                ``floor(fraction * held)`` in doubles, as ShuffleFL's research code does, which
                makes most small counts 0.
            uplink: The seconds that each client takes to send one sample; 1 by default.
            keys: The label of each cluster, in the order of the cluster numbers. Pass it if some
                cluster has no sample.

        Returns:
            The exchange, which has not been applied.

        Raises:
            ValueError: ``transition`` has the wrong shape or a negative entry, or a row sums to
                more than 1.

        Examples:
            >>> shards = Partition.from_indices([[0, 1, 2, 3], [4, 5]])
            >>> exchange = Exchange.from_transition(shards, [0] * 6, [[[0.25, 0.5]], [[0, 0]]])
            >>> exchange.moves.tolist(), exchange.pool().tolist()
            ([[0, 1, 0, 2]], [2])
        """
        holdings = Holdings.of(partition, clusters, keys)
        moves, offers = transition_moves(transition, holdings, as_rounding(rounding))
        return exchange_of(holdings, moves, uplink, offers=offers, cls=cls)

    @property
    def moves(self) -> IntArray:
        """Sorted rows of (sender, receiver, cluster number, count > 0)."""
        return read_only(self._moves)

    @property
    def num_moved(self) -> int:
        """How many samples move in all."""
        return int(self._moves[:, 3].sum())

    @property
    def latency(self) -> float:
        """The seconds that the slowest client needs to send and receive its samples."""
        received = sums_by(self._moves[:, 1], self._moves[:, 3], len(self._uplink))
        downlink = 0.0 if self._notes is None else self._notes.downlink
        return float((self._seconds(self._moves) + received * downlink).max())

    @property
    def round_time(self) -> float | None:
        """The slowest client's ``compute * size`` after the exchange, or ``None`` if unknown."""
        if self._notes is None or self._notes.compute is None:
            return None
        return round_time(held_after(self._holdings.held, self._moves), self._notes.compute)

    @property
    def pool_latency(self) -> float:
        """The seconds that all clients together need to upload the pool."""
        return sum(self._seconds(self._offers).tolist(), 0.0)

    @property
    def skew_bound(self) -> float | None:
        """For a planned exchange, a skew that no plan within the same limits gets below."""
        return None if self._notes is None else self._notes.skew_bound

    def apply(
        self, *, seed: int | None = None, copy: bool = False, features: Numbers | None = None
    ) -> Partition:
        """Return the partition after the exchange.

        Each client keeps its unsent samples in their order. Its arrivals follow, sorted by sender
        and then by cluster.

        Args:
            seed: Picks the samples to move at random. Without it, a sender gives up its first
                samples of each cluster, to the receivers in ascending order.
            copy: Senders also keep the samples that they send, so no client gets smaller.
            features: One row of numbers for each sample of the dataset, such as its pixels or an
                embedding. A sender then runs k-means on its cluster, and sends the samples nearest
                the centres. The k-means uses at most 32 principal components, and is seeded by
                ``seed``. Private samples and the pool are never chosen. The choice may differ
                between platforms and releases, so save a partition that you must repeat.

        Raises:
            ValueError: ``features`` has another length than ``clusters``, or a row that could be
                chosen is not finite.

        Examples:
            >>> shards = Partition.from_indices([range(6), []])
            >>> exchange = Exchange.from_moves(shards, [0] * 6, [(0, 1, 0, 2)])
            >>> exchange.apply(features=[[0], [1], [2], [50], [51], [52]])[1].tolist()
            [1, 4]
        """
        copy = as_flag(copy, "copy")
        if features is not None:
            largest = int(self._holdings.partition.indices.max(initial=-1))
            features = as_features(features, self._holdings.num_samples, largest + 1)
        return partition_after(
            self._holdings, self._moves, self._offers, seed=seed, copy=copy, features=features
        )

    def pool(self, *, seed: int | None = None) -> IntArray:
        """Return the samples that clients offer for distillation, by client and then by cluster.

        If ``apply`` gets the same seed, it moves none of these samples, even with ``features``.

        Args:
            seed: Picks the samples at random. Without it, a client offers the first of its samples
                that stay.
        """
        return pool_of(self._holdings, self._moves, self._offers, seed)

    def __repr__(self) -> str:
        holdings = self._holdings
        return (
            f"Exchange({self.num_moved:,} samples among {holdings.num_clients:,} clients, "
            f"{holdings.num_clusters:,} clusters)"
        )

    def __str__(self) -> str:
        """Describe the exchange as a dry run."""
        before, compute = self._holdings.held, None if self._notes is None else self._notes.compute
        lines = {
            "moves": f"{self.num_moved:,} of {int(before.count.sum()):,} samples",
            "latency": f"{self.latency:g} s",
            **before_and_after(before, self._moves, compute),
        }
        if self._notes is not None:
            lines["skew"] += f" (bound {self._notes.skew_bound:.4f})"
            lines["binding limit"] = self._notes.binding_limit
        if len(self._offers):
            lines["pool"] = f"{int(self._offers[:, 3].sum()):,} samples, {self.pool_latency:g} s"
        title = f"Exchange among {before.shape[0]:,} clients, {before.shape[1]:,} clusters"
        return f"{title}\n{aligned(lines)}"

    def _seconds(self, rows: IntArray) -> FloatArray:
        return sums_by(rows[:, 0], rows[:, 3], len(self._uplink)) * self._uplink


def exchange_of(
    holdings: Holdings,
    moves: IntArray,
    uplink: object,
    *,
    offers: IntArray | None = None,
    notes: PlanNotes | None = None,
    cls: type[Exchange] = Exchange,
) -> Exchange:
    """Take over moves that are already checked and sorted."""
    exchange = object.__new__(cls)
    exchange._holdings = holdings
    exchange._moves = moves
    exchange._offers = moves[:0] if offers is None else offers
    exchange._uplink = as_uplink(uplink, holdings.num_clients)
    exchange._notes = notes
    return exchange
