"""Spends what a plan leaves of its limits on whole cycles of moves.

The linear program may spend a budget on part of a long cycle, which rounding then loses. Here
Bellman-Ford, with one round for each move, finds the cycles that fit. A walk's state is the client
that a sample has reached, and the sample's cluster.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.sparse import csgraph, csr_matrix

from torchfedshard._core.arrays import FloatArray, IntArray
from torchfedshard.exchange._planner.limits import Limits
from torchfedshard.exchange._planner.tables import LEAST_GAIN, even_counts

_WORK = 10**7
"""How many values one search may compute."""
_MAX_SEARCHES = 8
_MISSING_BONUS = 1e-5
"""Breaks ties in favour of filling a cluster that a client lacks."""


def added_cycles(held: IntArray, movable: IntArray, limits: Limits, moves: IntArray) -> IntArray:
    """Return further moves that lower skew within the limits, as unsorted rows."""
    search = _Search(held, movable, limits, moves)
    added = [moves[:0]]
    length = min(search.budget, 2 * len(held))
    size = held.size + (0 if limits.routes is None else len(limits.routes) * held.shape[1])
    clients = _clients_on_cycles(limits.routes, len(held), length)
    num_searches = 0
    while starts := list(islice(clients, max(_WORK // (size * max(length, 1)), 1))):
        # Only an empty plan is worth a search from every client.
        while search.budget >= 2 and num_searches < _MAX_SEARCHES:
            cycles = search.add_cycles(np.array(starts), min(length, search.budget))
            added += cycles
            num_searches += len(moves) > 0 or len(added) > 1
            if not cycles:
                break
        else:
            break
    return np.concatenate(added)


def _clients_on_cycles(routes: IntArray | None, num_clients: int, length: int) -> Iterator[int]:
    """Yield the clients from which at most ``length`` links lead back."""
    if routes is None:
        yield from range(num_clients)
        return
    graph = csr_matrix((np.ones(len(routes)), routes.T), shape=(num_clients, num_clients))
    for first in range(0, num_clients, 64):
        clients = np.arange(first, min(first + 64, num_clients))
        hops = csgraph.dijkstra(graph, indices=clients, limit=length)
        last, client = routes[np.isin(routes[:, 1], clients)].T
        yield from np.unique(client[hops[client - first, last] < length]).tolist()


class _Search:
    """A plan's table and what is left of its limits, as cycles are added."""

    def __init__(self, held: IntArray, movable: IntArray, limits: Limits, moves: IntArray) -> None:
        self.even = np.add(*even_counts(limits.sizes, limits.totals))
        self.table, self.movable = held.copy(), movable.copy()
        self.sendable = (movable.sum(axis=1) if limits.max_sent is None else limits.max_sent).copy()
        self.budget = int(movable.sum()) if limits.max_moves is None else limits.max_moves
        self.routes = (
            None if limits.routes is None else limits.routes[limits.routes[:, 1].argsort()]
        )
        self._make(moves)

    def add_cycles(self, starts: IntArray, length: int) -> list[IntArray]:
        """Make the cycles through these clients that gain the most for each move."""
        now = self._costs(self.table)
        taking, giving = self._costs(self.table + 1) - now, self._costs(self.table - 1) - now
        blocked = np.where((self.movable > 0) & (self.sendable > 0)[:, None], 0, np.inf)
        each = np.arange(len(starts))
        # For each round, the least cost of a walk from each start whose last sample leaves a cell.
        leaving = [np.full((len(starts), *now.shape), np.inf)]
        leaving[0][each, starts] = (giving + blocked)[starts]
        gains = np.zeros((len(starts), length))
        for hop in range(length):
            arriving = self._carried(leaving[-1])
            taken = (arriving + taking).min(axis=2)
            gains[:, hop] = -taken[each, starts]
            # A client passes on one of its own: of the same cluster at no cost, or of another.
            leaving.append(np.minimum(arriving, taken[:, :, None] + giving) + blocked)

        # The best walk may use a cell twice, and gain less than it seems to. The shortest cannot.
        rates = gains / np.arange(1, length + 1)
        candidates = {
            (start, int(hop))
            for start in np.flatnonzero((rates > LEAST_GAIN).any(axis=1)).tolist()
            for hop in (rates[start].round(9).argmax(), (rates[start] > LEAST_GAIN).argmax())
        }
        made = []
        for start, hop in sorted(candidates, key=lambda at: (-rates[at].round(9), at[::-1])):
            if hop < self.budget:
                rounds = [costs[start] for costs in leaving[: hop + 1]]
                cycle = self._traced(int(starts[start]), rounds, taking, giving)
                while self._try(cycle, gains[start, hop]):
                    made.append(cycle)
        return made

    def _costs(self, table: IntArray) -> FloatArray:
        costs: FloatArray = np.maximum(table - self.even, 0) - _MISSING_BONUS * (table > 0)
        return costs

    def _carried(self, leaving: FloatArray) -> FloatArray:
        if self.routes is None:
            return np.broadcast_to(leaving.min(axis=1, keepdims=True), leaving.shape)
        receivers, firsts = np.unique(self.routes[:, 1], return_index=True)
        arriving = np.full_like(leaving, np.inf)
        arriving[:, receivers] = np.minimum.reduceat(leaving[:, self.routes[:, 0]], firsts, axis=1)
        return arriving

    def _traced(
        self, client: int, rounds: list[FloatArray], taking: FloatArray, giving: FloatArray
    ) -> IntArray:
        """Follow the cheapest walk back from its end, and return its moves."""
        moves: list[tuple[int, int, int, int]] = []
        for leaving in reversed(rounds):
            senders = np.arange(len(leaving))
            if self.routes is not None:
                senders = self.routes[self.routes[:, 1] == client, 0]
            costs = leaving[senders] + taking[client]
            if moves:
                passed_on = moves[-1][2]
                costs += giving[client, passed_on]
                costs[:, passed_on] = leaving[senders, passed_on]
            sender, cluster = divmod(int(costs.argmin()), costs.shape[1])
            moves.append((int(senders[sender]), client, cluster, 1))
            client = moves[-1][0]
        return np.array(moves)

    def _try(self, cycle: IntArray, gain: float) -> bool:
        before = self._costs(self.table).sum()
        self._make(cycle)
        fits = min(self.budget, self.movable.min(), self.sendable.min()) >= 0
        if fits and before - self._costs(self.table).sum() > gain - LEAST_GAIN:
            return True
        self._make(cycle * np.array([1, 1, 1, -1]))
        return False

    def _make(self, moves: IntArray) -> None:
        sender, receiver, cluster, count = moves.T
        np.add.at(self.table, (receiver, cluster), count)
        np.subtract.at(self.table, (sender, cluster), count)
        np.subtract.at(self.movable, (sender, cluster), count)
        np.subtract.at(self.sendable, sender, count)
        self.budget -= int(count.sum())
