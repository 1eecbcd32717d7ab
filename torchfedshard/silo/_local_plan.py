"""One rank's part of an exchange: which of its samples stay, and which go where."""

from dataclasses import dataclass

import numpy as np

from torchfedshard._core.arguments import as_floats
from torchfedshard._core.arrays import Array, IntArray, sums_by
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import as_labels
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.exchange._exchange import exchange_of
from torchfedshard.exchange._holdings import Holdings, cells_of
from torchfedshard.exchange._planner.plan import plan_moves
from torchfedshard.exchange._pool import as_pool_size, pool_offers
from torchfedshard.exchange._transition import SenderRows, even_totals, warn_if_most_is_lost
from torchfedshard.partition._partition import Partition, from_flat
from torchfedshard.silo._request import Request
from torchfedshard.silo._transport.channel import Channel

_PLANNER = 0


@dataclass(frozen=True)
class LocalPlan:
    """All positions are those in the dataset that was passed."""

    after: Partition
    """The samples for each receiver. This rank's own entry lists what stays, ascending."""
    moved: IntArray
    """Rows of a position and the global rank that receives it."""
    sent: IntArray
    """The ledger: those rows, and the pool's for each other rank."""
    pool: IntArray
    pool_seconds: float
    keys: Array
    """The clusters that all ranks know, and then this rank's wholly private ones."""
    codes: Array
    """The cluster number of each sample."""


def local_plan(request: Request, channel: Channel) -> LocalPlan:
    """A collective.

    What an ``Exchange`` picks from a client depends on no other client's samples, so each
    rank applies one in which it alone holds any.
    """
    communicator = channel.communicator
    with communicator.together():
        size = len(request.clusters)
        offsets = np.where(np.arange(communicator.size + 1) > communicator.rank, size, 0)
        alone = from_flat(np.arange(size), offsets)
        keys, num_common = _with_private_keys(request)
        holdings = Holdings.of(alone, request.clusters, keys)
        codes = holdings.movable_codes
        if (private := request.lineage.private).any():
            holdings = Holdings.of(alone, request.clusters, keys, private)
        counts = np.stack(
            [holdings.held.dense()[communicator.rank], holdings.movable.dense()[communicator.rank]]
        )
        common, unnamed = np.hsplit(counts, [num_common])

    if request.transition is None:
        moves, offers = _planned(np.column_stack([common, unnamed.sum(axis=1)]), request, channel)
    else:
        moves, offers = _from_transition(common[0], request, communicator)
    with communicator.together():
        _refuse_overdraft(np.concatenate([moves, offers]), counts[1], holdings.keys)
        exchange = exchange_of(holdings, moves, request.uplink, offers=offers)
        after = exchange.apply(seed=request.seed, copy=request.copy, features=request.features)
        pool = exchange.pool(seed=request.seed)
        _refuse_unlinked_pool(len(pool), request.links, communicator.rank)
        moved = _ledger(list(after), request.global_ranks, communicator.rank)
        with_pool = [np.concatenate([each, pool]) for each in after] if len(pool) else None
        sent = _ledger(with_pool, request.global_ranks, communicator.rank) if with_pool else moved
        return LocalPlan(after, moved, sent, pool, exchange.pool_latency, holdings.keys, codes)


def _with_private_keys(request: Request) -> tuple[Array, int]:
    """Return the clusters that all ranks know, then the wholly private; and how many come first."""
    assert request.keys is not None
    common, private = request.keys.tolist(), request.lineage.private
    if not private.any():
        return request.keys, len(common)
    named = {*common, *encode(request.clusters[~private]).keys.tolist()}
    own = [key for key in encode(request.clusters[private]).keys.tolist() if key not in named]
    return as_labels(common + own, "the clusters of all ranks"), len(common)


def _ledger(by_receiver: list[IntArray], global_ranks: list[int], rank: int) -> IntArray:
    by_receiver = [each[:0] if to == rank else each for to, each in enumerate(by_receiver)]
    receivers = np.repeat(global_ranks, [len(each) for each in by_receiver])
    return np.column_stack([np.concatenate(by_receiver), receivers]).astype(np.int64, copy=False)


def _planned(counts: IntArray, request: Request, channel: Channel) -> tuple[IntArray, IntArray]:
    """Return this rank's moves and offers. Only the planner sees those of the others.

    The last column of ``counts`` is the sum of the clusters whose names stay on their rank.
    """
    communicator = channel.communicator
    is_planner = communicator.rank == _PLANNER
    tables = channel.send_tables({_PLANNER: counts}, range(communicator.size if is_planner else 0))
    rows_by_sender = {}
    with communicator.together():
        if is_planner:
            held, movable = np.stack([each.reshape(counts.shape) for each in tables.values()], 1)
            rows = _moves_and_offers(held, movable, request)
            rows_by_sender = {sender: rows[rows[:, 0] == sender] for sender in tables}
    rows = channel.send_tables(rows_by_sender, [_PLANNER])[_PLANNER].reshape(-1, 4)
    is_offer = rows[:, 0] == rows[:, 1]
    return rows[~is_offer], rows[is_offer]


def _moves_and_offers(held: IntArray, movable: IntArray, request: Request) -> IntArray:
    if not held[:, -1].any():
        held, movable = held[:, :-1], movable[:, :-1]
    pool_size = as_pool_size(request.pool_size, int(movable.sum()))
    moves, _ = plan_moves(
        held,
        movable,
        max_moves=request.max_moves,
        max_latency=request.max_latency,
        uplink=request.uplink,
        links=request.links,
    )
    if not pool_size:
        return moves
    return np.concatenate([moves, pool_offers(cells_of(movable), moves, pool_size)])


def _from_transition(
    held: IntArray, request: Request, communicator: Communicator
) -> tuple[IntArray, IntArray]:
    """Return this rank's moves and offers. Of the other ranks, it needs only their totals."""
    rank, size = communicator.rank, communicator.size
    meaning = "the clusters of all ranks, less wholly private ones, x ranks; keys= lists the rows"
    with communicator.together():
        fractions = as_floats(request.transition, "transition", (len(held), size), meaning)
        rows = SenderRows.of(rank, fractions, held, size)
        moves, offers = rows.rounded_down()
        own_totals = [*rows.asked(), moves[:, 3].sum(), offers[:, 3].sum()]
    if request.rounding == "floor":
        return moves, offers

    totals = communicator.swap_rows(np.full((size, len(own_totals)), own_totals, np.int64))
    asked, (num_moved, pool_size) = totals[:, :2], totals[:, 2:].sum(axis=0)
    with communicator.together():
        if request.rounding == "even":
            return rows.rounded_to(even_totals(asked)[rank])
        warn_if_most_is_lost(asked, num_moved, pool_size, stacklevel=5)
        return moves, offers


def _refuse_overdraft(rows: IntArray, movable: IntArray, keys: Array) -> None:
    wanted = sums_by(rows[:, 2], rows[:, 3], len(keys))
    for number in np.flatnonzero(wanted > movable)[:1]:
        raise ValueError(
            f"transition sends or offers {wanted[number]} samples of the cluster "
            f"{keys.tolist()[number]!r}, but only {movable[number]} are not private; "
            "lower the fractions, which are of all that the rank holds"
        )


def _refuse_unlinked_pool(num_offered: int, links: Array | None, rank: int) -> None:
    if num_offered == 0 or links is None:
        return
    if closed := [receiver for receiver in np.flatnonzero(~links[rank]) if receiver != rank]:
        raise ValueError(
            f"pool_size asks rank {rank} for {num_offered} samples, which go to every rank, but "
            f"links[{rank}][{closed[0]}] forbids that route; allow it, mark this rank's samples as "
            "private, or leave pool_size out"
        )
