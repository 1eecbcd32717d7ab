"""How fractions and pool sizes become whole samples."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard.exchange._transition import SenderRows, even_totals

LABELS = np.arange(60_000) % 10
HUNDRED = tfs.partition.iid(LABELS, 100)
OTHERS = np.broadcast_to(1 - np.eye(100)[:, None], (100, 10, 100))


def counts_of(exchange, shards, labels, shape):
    """Return senders x clusters x receivers, with the pool on the diagonal."""
    counts = np.zeros(shape, dtype=int)
    sender, receiver, cluster, count = exchange.moves.T
    counts[sender, cluster, receiver] = count
    pool = exchange.pool()
    for client, members in enumerate(shards):
        offered = labels[pool[np.isin(pool, members)]]
        counts[client, :, client] = np.bincount(offered, minlength=shape[1])
    return counts


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_send_10_percent(dtype):
    transition = (0.1 / 99 * OTHERS).astype(dtype)
    assert (
        tfs.Exchange.from_transition(HUNDRED, LABELS, transition, rounding="floor").num_moved == 0
    )
    exchange = tfs.Exchange.from_transition(HUNDRED, LABELS, transition)
    sender, receiver, _, count = exchange.moves.T
    assert np.bincount(sender, count).tolist() == [60] * 100
    assert np.abs(np.bincount(receiver, count) - 60).max() < 30


@pytest.mark.parametrize(("rounding", "moved"), [({}, 29), ({"rounding": "floor"}, 28)])
def test_0_29_of_100_samples(rounding, moved):
    shards, transition = tfs.Partition.from_indices([range(100), []]), [[[0, 0.29]], [[0, 0]]]
    assert (
        tfs.Exchange.from_transition(shards, [0] * 100, transition, **rounding).num_moved == moved
    )


@pytest.mark.parametrize("seed", range(60))
def test_even_counts_and_totals_are_within_one_sample(seed):
    generator = np.random.default_rng(seed)
    clients, clusters = generator.integers(1, [7, 30])
    labels = generator.integers(clusters, size=generator.choice([60, 900]))
    shards = tfs.partition.iid(labels, clients, seed=seed)
    transition = generator.dirichlet(np.ones(clients), size=(clients, clusters))
    if seed % 2:  # Rows that give everything away, beside rows that only fill the pool.
        transition[:, ::2] *= np.eye(clients)[:, None]
    else:
        transition *= generator.random((clients, clusters, 1))
    exchange = tfs.Exchange.from_transition(
        shards, labels, transition, rounding="even", keys=range(clusters)
    )
    held = np.array([np.bincount(labels[members], minlength=clusters) for members in shards])
    counts = counts_of(exchange, shards, labels, transition.shape)
    errors = counts - transition * held[:, :, None]
    pool = np.einsum("dkd->d", errors)
    assert (counts.sum(axis=2) <= held).all()
    assert np.abs([*errors.ravel(), *pool, pool.sum(), *errors.sum(axis=(1, 2)) - pool]).max() < 1


def test_clusters_of_one_sample_can_both_send_and_fill_the_pool():
    shards = tfs.Partition.from_indices([range(400), []])
    transition = np.zeros((2, 400, 2))
    transition[0, :, 0] = transition[0, :200, 1] = 0.5
    for first in range(0, 40, 4):
        keys = np.roll(np.arange(400), first)
        exchange = tfs.Exchange.from_transition(
            shards, range(400), np.roll(transition, first, axis=1), rounding="even", keys=keys
        )
        assert (exchange.num_moved, len(exchange.pool())) == (100, 200)


def test_a_larger_fraction_is_rounded_up_more_often():
    shards = tfs.Partition.from_indices([range(2000), []])
    transition = np.zeros((2, 2000, 2))
    transition[0, :, 1] = np.tile([0.1, 0.7], 1000)
    moves = tfs.Exchange.from_transition(shards, range(2000), transition, rounding="even").moves
    assert np.bincount(moves[:, 2] % 2) == pytest.approx([100, 700], abs=30)


def test_one_sender_needs_no_table_of_all_pairs():
    tracemalloc.start()
    try:
        rows = SenderRows.of(7, np.full((10, 5000), 1e-5), np.full(10, 100), 5000)
        moves, _ = rows.rounded_to(even_totals(np.tile(rows.asked(), (5000, 1)))[7])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert moves[:, 3].sum() == 50
    assert peak < 200 * 10 * 5000


def test_an_unknown_rounding():
    with pytest.raises(ValueError, match="rounding must be one of 'floor', 'even', not 'up'"):
        tfs.Exchange.from_transition(HUNDRED, LABELS, OTHERS * 0, rounding="up")


def test_a_sized_pool_is_even_and_neither_private_nor_moved():
    shards = tfs.partition.dirichlet(LABELS, 10, alpha=0.3)
    private = (np.arange(60_000) >= 200) & (LABELS == 3) | (np.arange(60_000) % 7 == 0)
    limits = {"max_moves": 600, "private": private, "uplink": [0.5] * 10}
    exchange = tfs.plan_exchange(shards, LABELS, pool_size=1000, **limits)
    assert np.array_equal(exchange.moves, tfs.plan_exchange(shards, LABELS, **limits).moves)
    assert exchange.pool_latency == 500
    for seed in (None, 1):
        pool, after = exchange.pool(seed=seed), exchange.apply(seed=seed)
        stayed = np.concatenate(list(map(np.intersect1d, shards, after)))
        available = stayed[~private[stayed]]
        assert len(np.intersect1d(pool, available)) == len(pool) == 1000
        by_class = np.bincount(LABELS[pool])
        assert by_class[3] == (LABELS[available] == 3).sum() < 20
        assert np.ptp(np.delete(by_class, 3)) <= 1


def test_clients_offer_in_proportion_to_what_they_hold():
    shards = tfs.Partition.from_indices([range(900), range(900, 1000)])
    assert (tfs.plan_exchange(shards, [0] * 1000, pool_size=50).pool() >= 900).sum() == 5


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        (13, ValueError, "pool_size is 13, but only 12"),
        (9, ValueError, "pool_size is 9, but only 8"),
        (-1, ValueError, "pool_size must be at least 0"),
        (0.1, TypeError, "pool_size must be an integer"),
    ],
)
def test_bad_pool_sizes(size, error, message):
    shards, labels = tfs.Partition.from_indices([range(6), range(6, 12)]), [0] * 6 + [1] * 6
    assert len(tfs.plan_exchange(shards, labels, max_moves=4, pool_size=8).pool()) == 8
    with pytest.raises(error, match=message):
        tfs.plan_exchange(shards, labels, max_moves=4, pool_size=size)


def streams():
    labels = np.arange(90) % 4
    shards = tfs.Partition.from_indices([range(40), range(40, 70), range(70, 90)])
    transition = (np.arange(36).reshape(3, 4, 3) % 7) / 17
    even = tfs.Exchange.from_transition(shards, labels, transition, rounding="even")
    return {
        "even moves": even.moves.tolist(),
        "even pool": even.pool().tolist(),
        "sized pool": tfs.plan_exchange(shards, labels, max_moves=0, pool_size=18).pool().tolist(),
    }


def test_pinned_streams():
    stored = Path(__file__).parents[1] / "stored" / "exchange-streams.json"
    assert streams() == json.loads(stored.read_text())
