"""One rank's part of an exchange: which of its samples stay, and which go where."""

from dataclasses import dataclass

import numpy as np

from torchfedshard._core.arguments import as_floats
from torchfedshard._core.arrays import Array, IntArray, sums_by
from torchfedshard.exchange._exchange import exchange_of
from torchfedshard.exchange._holdings import Holdings
from torchfedshard.exchange._moves import transition_moves
from torchfedshard.exchange._planner.plan import plan_moves
from torchfedshard.partition._partition import Partition, from_flat
from torchfedshard.silo._request import Request
from torchfedshard.silo._transport.channel import Channel

_PLANNER = 0


@dataclass(frozen=True)
class LocalPlan:
    """All positions are those in the dataset that was passed."""

    after: Partition
    """The samples for each receiver. This rank's own entry lists what stays, ascending."""
    sent: IntArray
    """The ledger: rows of a position and the global rank that receives it."""
    pool: IntArray
    pool_seconds: float
    keys: Array
    codes: Array
    """The cluster number of each sample."""


def local_plan(request: Request, channel: Channel) -> LocalPlan:
    """A collective.

    What an :class:`Exchange` picks from a client depends on no other client's samples, so each
    rank applies one in which it alone holds any.
    """
    communicator = channel.communicator
    with communicator.together():
        size = len(request.clusters)
        offsets = np.where(np.arange(communicator.size + 1) > communicator.rank, size, 0)
        alone = from_flat(np.arange(size), offsets)
        holdings = Holdings.of(alone, request.clusters, request.keys)
        codes = holdings.movable_codes
        if (private := request.lineage.private).any():
            holdings = Holdings.of(alone, request.clusters, request.keys, private)
        counts = np.stack(
            [holdings.held.dense()[communicator.rank], holdings.movable.dense()[communicator.rank]]
        )

    if request.transition is None:
        moves, offers = _planned(counts, request, channel), None
    with communicator.together():
        if request.transition is not None:
            moves, offers = _from_transition(request, holdings, counts[1], communicator.rank)
        exchange = exchange_of(holdings, moves, request.uplink, offers=offers)
        after = exchange.apply(seed=request.seed, copy=request.copy)
        pool = exchange.pool(seed=request.seed)
        receivers = np.repeat(request.global_ranks, after.sizes)
        rows = np.column_stack([after.indices, receivers]).astype(np.int64, copy=False)
        sent = rows[receivers != communicator.global_rank]
        return LocalPlan(after, sent, pool, exchange.pool_latency, holdings.keys, codes)


def _planned(counts: IntArray, request: Request, channel: Channel) -> IntArray:
    """Return this rank's moves. Only the planner sees the counts and moves of the others."""
    communicator = channel.communicator
    to_planner = np.tile(np.arange(communicator.size) == _PLANNER, (communicator.size, 1))
    tables = channel.send_tables(to_planner, {_PLANNER: counts})
    moves_by_sender = {}
    with communicator.together():
        if communicator.rank == _PLANNER:
            held, movable = np.stack([each.reshape(counts.shape) for each in tables.values()], 1)
            moves, _ = plan_moves(
                held,
                movable,
                max_moves=request.max_moves,
                max_latency=request.max_latency,
                uplink=request.uplink,
                links=request.links,
            )
            moves_by_sender = {sender: moves[moves[:, 0] == sender] for sender in tables}
    return channel.send_tables(to_planner.T, moves_by_sender)[_PLANNER].reshape(-1, 4)


def _from_transition(
    request: Request, holdings: Holdings, movable: IntArray, rank: int
) -> tuple[IntArray, IntArray]:
    shape = holdings.num_clusters, holdings.num_clients
    meaning = "this rank's rows: the clusters of all ranks x ranks; pass keys= to list the clusters"
    fractions = np.zeros((holdings.num_clients, *shape))
    fractions[rank] = as_floats(request.transition, "transition", shape, meaning)
    moves, offers = transition_moves(fractions, holdings)

    _, _, cluster, count = np.concatenate([moves, offers]).T
    wanted = sums_by(cluster, count, holdings.num_clusters)
    for number in np.flatnonzero(wanted > movable)[:1]:
        raise ValueError(
            f"transition sends or offers {wanted[number]} samples of the cluster "
            f"{holdings.keys.tolist()[number]!r}, but only {movable[number]} are not private; "
            "lower the fractions, which are of all that the rank holds"
        )
    return moves, offers
