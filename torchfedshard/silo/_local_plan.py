"""One rank's part of an exchange: which of its samples stay, and which go where."""

from dataclasses import dataclass, replace

import numpy as np

from torchfedshard._core.arguments import as_floats
from torchfedshard._core.arrays import Array, IntArray, first_true, sums_by
from torchfedshard._core.grouping import encode
from torchfedshard._core.labels import as_labels
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.exchange._dry_run import aligned, before_and_after
from torchfedshard.exchange._exchange import exchange_of
from torchfedshard.exchange._holdings import Holdings, cells_of
from torchfedshard.exchange._planner.links import Links
from torchfedshard.exchange._planner.plan import plan_moves
from torchfedshard.exchange._pool import as_pool_size, pool_offers
from torchfedshard.exchange._transition import SenderRows, even_totals
from torchfedshard.partition._partition import Partition, from_flat
from torchfedshard.silo._arguments import ExchangeArguments
from torchfedshard.silo._transport.channel import Channel

_PLANNER = 0


@dataclass(frozen=True)
class LocalPlan:
    """This rank's part of an exchange. Positions refer to the dataset that the user passed."""

    after: Partition
    """The samples for each receiver. This rank's own entry lists what stays, ascending."""
    moved: IntArray
    """Rows of a position and the global rank that receives it."""
    sent: IntArray
    """The ledger: the rows of ``moved``, plus a row for each pool sample and each other rank."""
    pool: IntArray
    pool_seconds: float
    keys: Array
    """The clusters that all ranks know, and then this rank's wholly private ones."""
    codes: Array
    """The cluster number of each sample."""
    outcome: str | None
    """What a planned exchange does for all ranks together, as lines of a dry run."""


def local_plan(arguments: ExchangeArguments, channel: Channel) -> LocalPlan:
    """Decide which of this rank's samples go where. It is a collective.

    The samples that an ``Exchange`` picks from a client do not depend on the other clients. So each
    rank builds an exchange in which all other clients are empty, and applies that.
    """
    communicator = channel.communicator
    with communicator.together():
        size = len(arguments.clusters)
        offsets = np.where(np.arange(communicator.size + 1) > communicator.rank, size, 0)
        alone = from_flat(np.arange(size), offsets)
        keys, num_common = _with_private_keys(arguments)
        holdings = Holdings.of(alone, arguments.clusters, keys)
        codes = holdings.movable_codes
        if (private := arguments.lineage.private).any():
            holdings = Holdings.of(alone, arguments.clusters, keys, private)
        counts = np.stack(
            [holdings.held.dense()[communicator.rank], holdings.movable.dense()[communicator.rank]]
        )
        common, unnamed = np.hsplit(counts, [num_common])

    if arguments.transition is None:
        table = np.column_stack([common, unnamed.sum(axis=1)])
        moves, offers, outcome = _planned(table, arguments, channel)
    else:
        (moves, offers), outcome = _from_transition(common, arguments, communicator), None
    with communicator.together():
        _refuse_overdraft(np.concatenate([moves, offers]), counts[1], holdings.keys)
        exchange = exchange_of(holdings, moves, arguments.uplink, offers=offers)
        after = exchange.apply(
            seed=arguments.seed, copy=arguments.copy, features=arguments.features
        )
        pool = exchange.pool(seed=arguments.seed)
        _refuse_unlinked_pool(len(pool), arguments.options.links, communicator.rank)
        moved = _ledger(list(after), arguments.global_ranks, communicator.rank)
        with_pool = [np.concatenate([each, pool]) for each in after] if len(pool) else None
        sent = _ledger(with_pool, arguments.global_ranks, communicator.rank) if with_pool else moved
        return LocalPlan(
            after, moved, sent, pool, exchange.pool_latency, holdings.keys, codes, outcome
        )


def _with_private_keys(arguments: ExchangeArguments) -> tuple[Array, int]:
    """Return the common clusters plus this rank's wholly private ones, and how many are common."""
    assert arguments.keys is not None
    common, private = arguments.keys.tolist(), arguments.lineage.private
    if not private.any():
        return arguments.keys, len(common)
    named = {*common, *encode(arguments.clusters[~private]).keys.tolist()}
    own = [key for key in encode(arguments.clusters[private]).keys.tolist() if key not in named]
    return as_labels(common + own, "the clusters of all ranks"), len(common)


def _ledger(by_receiver: list[IntArray], global_ranks: list[int], rank: int) -> IntArray:
    by_receiver = [each[:0] if to == rank else each for to, each in enumerate(by_receiver)]
    receivers = np.repeat(global_ranks, [len(each) for each in by_receiver])
    return np.column_stack([np.concatenate(by_receiver), receivers]).astype(np.int64, copy=False)


def _planned(
    counts: IntArray, arguments: ExchangeArguments, channel: Channel
) -> tuple[IntArray, IntArray, str]:
    """Return this rank's moves, its offers to the pool, and a text that sums up the plan.

    Only the planning rank sees the other ranks' counts. The last column of ``counts`` adds up the
    wholly private clusters, whose names are not sent.
    """
    communicator, compute = channel.communicator, arguments.options.compute
    is_planner = communicator.rank == _PLANNER
    own = np.append(counts, 0 if compute is None else compute[:1].view(np.int64))
    reports = channel.send_tables({_PLANNER: own}, range(communicator.size if is_planner else 0))
    rows_by_sender, outcome = {}, None
    with communicator.together():
        if is_planner:
            rows, outcome = _plan_for_all(np.stack(list(reports.values())), arguments)
            rows_by_sender = {sender: rows[rows[:, 0] == sender] for sender in reports}
    rows = channel.send_tables(rows_by_sender, [_PLANNER])[_PLANNER].reshape(-1, 4)
    is_offer = rows[:, 0] == rows[:, 1]
    return rows[~is_offer], rows[is_offer], communicator.gather(outcome)[_PLANNER]


def _plan_for_all(reports: IntArray, arguments: ExchangeArguments) -> tuple[IntArray, str]:
    """Return the moves and offers of all ranks, and a text that sums up the plan.

    Each row of ``reports`` has a rank's count of each cluster, then its counts of the samples that
    may move, and last its ``compute``, viewed as an int64.
    """
    options, counts = arguments.options, reports[:, :-1].reshape(len(reports), 2, -1)
    if options.compute is not None:
        options = replace(options, compute=reports[:, -1].view(np.float64))
    if not counts[:, :, -1].any():
        counts = counts[:, :, :-1]
    held, movable = cells_of(counts[:, 0]), cells_of(counts[:, 1])
    pool_size = as_pool_size(arguments.pool_size, int(movable.count.sum()))
    moves, notes = plan_moves(held, movable, options)
    offers = pool_offers(movable, moves, pool_size) if pool_size else moves[:0]
    lines = before_and_after(held, moves, options.compute) | {"binding limit": notes.binding_limit}
    return np.concatenate([moves, offers]), aligned(lines)


def _from_transition(
    counts: IntArray, arguments: ExchangeArguments, communicator: Communicator
) -> tuple[IntArray, IntArray]:
    """Return this rank's moves and offers. The ranks tell each other only their totals."""
    (held, movable), rank, size = counts, communicator.rank, communicator.size
    meaning = (
        "clusters x ranks, with a row for each cluster of any rank that is not wholly private; "
        "keys= lists the rows"
    )
    with communicator.together():
        fractions = as_floats(arguments.transition, "transition", (len(held), size), meaning)
        rows = SenderRows.of(rank, fractions, held, size)
    if arguments.rounding == "floor":
        return rows.rounded_down()
    asked = communicator.swap_rows(np.tile(rows.asked(), (size, 1)))
    with communicator.together():
        return rows.rounded_to(even_totals(asked)[rank], movable)


def _refuse_overdraft(rows: IntArray, movable: IntArray, keys: Array) -> None:
    wanted = sums_by(rows[:, 2], rows[:, 3], len(keys))
    if (number := first_true(wanted > movable)) is not None:
        raise ValueError(
            f"transition sends or offers {wanted[number]} samples of the cluster "
            f"{keys.tolist()[number]!r}, but only {movable[number]} are not private; lower the "
            "fractions, which count the private samples too"
        )


def _refuse_unlinked_pool(num_offered: int, links: Links, rank: int) -> None:
    if num_offered and (closed := np.flatnonzero(~links.reached_from(rank)).tolist()):
        raise ValueError(
            f"pool_size asks rank {rank} for {num_offered} samples, which go to every rank, but "
            f"links[{rank}][{closed[0]}] forbids that route; allow it, mark this rank's samples as "
            "private, or leave pool_size out"
        )
