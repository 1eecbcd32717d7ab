import json
import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import torchfedshard as tfs

RECORDED = json.loads(Path(__file__).with_name("shufflefl-vectors.json").read_text())["cases"]
SHARDS = tfs.Partition.from_indices([[3, 0, 1, 2], [4, 5], []])
CLUSTERS = list("aabaab")


def as_lists(partition):
    return [members.tolist() for members in partition]


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_outputs_recorded_from_shufflefl(case):
    bounds = np.cumsum([0, *map(len, case["clusters"])])
    shards = tfs.Partition.from_indices([range(*pair) for pair in pairwise(bounds)])
    clusters = [cluster for client in case["clusters"] for cluster in client]
    transition = np.array(case["transition"])

    def build(fractions):
        keys = range(transition.shape[1])
        return tfs.Exchange.from_transition(
            shards, clusters, fractions, rounding="floor", uplink=case["uplink"], keys=keys
        )

    if not case["rows_at_most_one"]:
        with pytest.raises(ValueError, match=r"transition\[\d\]\[\d\]"):
            build(transition)
        return
    exchange = build(transition)
    assert as_lists(exchange.apply()) == case["exchange"]["devices"]
    assert exchange.pool_latency == pytest.approx(case["exchange"]["latency"])
    assert build(transition * np.eye(len(shards))[:, None]).pool().tolist() == case["as_is"]["kd"]


def reference(shards, clusters, moves, private):
    kept, arrivals = as_lists(shards), [[] for _ in shards]
    for sender, receiver, cluster, count in sorted(moves):
        run = [i for i in kept[sender] if clusters[i] == cluster and not private[i]][:count]
        kept[sender] = [i for i in kept[sender] if i not in run]
        arrivals[receiver] += run
    return [own + new for own, new in zip(kept, arrivals, strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_random_moves_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    width = 256 if seed == 0 else 255 if seed == 1 else 4  # The edges of one-byte codes.
    clusters, private = rng.permutation(np.arange(600) % width), rng.random(600) < 0.3
    shards = tfs.Partition.from_indices(
        np.split(rng.permutation(600), np.sort(rng.integers(600, size=4)))
    )
    moves = [
        (sender, receiver, cluster, int(count))
        for sender, members in enumerate(shards)
        for cluster in range(width)
        for receiver, count in enumerate(
            rng.multinomial(((clusters[members] == cluster) & ~private[members]).sum(), [0.2] * 5)
        )
        if receiver != sender
    ]
    exchange = tfs.Exchange.from_moves(shards, clusters, rng.permutation(moves), private=private)
    assert exchange.moves.tolist() == sorted(list(move) for move in moves if move[3])
    assert as_lists(exchange.apply()) == reference(shards, clusters, moves, private)

    drawn = exchange.apply(seed=seed)
    assert drawn == exchange.apply(seed=seed) != exchange.apply(seed=seed + 1)
    assert np.array_equal(drawn.counts(clusters), exchange.apply().counts(clusters))
    assert np.array_equal(np.sort(np.concatenate(list(drawn))), np.arange(600))
    for before, after, copied in zip(
        shards, drawn, exchange.apply(seed=seed, copy=True), strict=True
    ):
        assert np.isin(before[private[before]], after).all()
        assert copied.tolist() == [*before, *after[~np.isin(after, before)]]


def test_a_seed_draws_members_uniformly_and_keeps_the_pool_at_home():
    shards = tfs.Partition.from_indices([range(10), []])
    exchange = tfs.Exchange.from_transition(shards, [0] * 10, [[[0.4, 0.3]], [[0, 0]]])
    moved = np.zeros(10)
    for seed in range(1_000):
        stayed, arrived = exchange.apply(seed=seed)
        pool = exchange.pool(seed=seed)
        assert len(set(pool) & set(stayed)) == len(pool) == 4
        moved[arrived] += 1
    assert np.abs(moved - 300).max() < 60


def test_members():
    moves = [(1, 0, 1, 1), (0, 2, 0, 1), (0, 1, 0, 1), (0, 2, 0, 1), (2, 2, 0, 0)]
    exchange = tfs.Exchange.from_moves(SHARDS, CLUSTERS, moves, uplink=[0.5, 2, 9])
    assert exchange.moves.tolist() == [[0, 1, 0, 1], [0, 2, 0, 2], [1, 0, 1, 1]]
    assert not exchange.moves.flags.writeable
    assert (exchange.num_moved, exchange.latency, exchange.pool_latency) == (4, 2.0, 0.0)
    assert exchange.pool().tolist() == []
    assert as_lists(exchange.apply()) == [[2, 5], [4, 3], [0, 1]]
    assert pickle.loads(pickle.dumps(exchange)).apply() == exchange.apply()
    skews = f"{SHARDS.skew(CLUSTERS):.4f} before, {exchange.apply().skew(CLUSTERS):.4f} after"
    assert skews in str(exchange)
    assert tfs.Exchange.from_moves(SHARDS, CLUSTERS, []).apply() == SHARDS


def test_keys_number_the_clusters():
    exchange = tfs.Exchange.from_moves(SHARDS, CLUSTERS, [(0, 2, 0, 1)], keys=["b", "z", "a"])
    assert exchange.apply()[2].tolist() == [2]


def test_a_row_just_over_one_cuts_later_receivers_short():
    size = 4_000_000
    shards = tfs.Partition.from_indices([np.arange(size), [], []])
    transition = torch.zeros(3, 1, 3, dtype=torch.float64, requires_grad=True).clone()
    transition[0, 0] = torch.tensor([3e-7, 0.5 + 3e-7, 0.5 + 3e-7], dtype=torch.float64)
    exchange = tfs.Exchange.from_transition(shards, np.zeros(size, dtype=np.uint8), transition)
    assert exchange.moves[:, 3].tolist() == [2_000_001, 1_999_999]
    assert len(exchange.pool()) == 0


@pytest.mark.parametrize("entry", [-0.1, np.nan, np.inf, 1.01])
def test_bad_fractions_name_their_row(entry):
    transition = np.zeros((3, 2, 3))
    transition[1, 0, 2] = entry
    with pytest.raises(ValueError, match=r"transition\[1\]\[0\]"):
        tfs.Exchange.from_transition(SHARDS, CLUSTERS, transition)


def test_a_transition_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"shape \(3, 2, 3\).*keys="):
        tfs.Exchange.from_transition(SHARDS, CLUSTERS, np.zeros((3, 3, 3)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"moves": [(0, 1, 0, 2), (0, 2, 0, 2)]},
            ValueError,
            "send 4 samples of cluster 0.*holds 3",
        ),
        ({"moves": [(2, 1, 0, 1)]}, ValueError, "holds 0"),
        ({"moves": [(0, 1, 0, 2**62)] * 4}, ValueError, "more than all"),
        ({"moves": [(0, 0, 0, 1)]}, ValueError, "itself"),
        ({"moves": [(0, 3, 0, 1)]}, ValueError, "client beyond"),
        ({"moves": [(0, 1, 2, 1)]}, ValueError, "cluster number"),
        ({"moves": [(0, 1, 0, -1)]}, ValueError, "negative"),
        ({"moves": [(0, 1, 0, 0.5)]}, TypeError, "integer rows"),
        ({"moves": [(0, 1, 0)]}, ValueError, "shape"),
        ({"private": [True] * 6}, ValueError, "not private"),
        ({"private": [0, 1]}, TypeError, "boolean mask"),
        ({"private": [True]}, ValueError, "private has 1"),
        ({"uplink": [1, 1]}, ValueError, "uplink"),
        ({"uplink": [1, -1, 1]}, ValueError, r"uplink\[1\]"),
        ({"keys": ["a"]}, ValueError, "lacks the cluster 'b'"),
        ({"keys": ["a", "b", "a"]}, ValueError, "'a' twice"),
        ({"clusters": ["a"]}, ValueError, "clusters has 1"),
        ({"partition": [[0]]}, TypeError, "from_indices"),
    ],
)
def test_bad_requests(changes, error, message):
    arguments = {"partition": SHARDS, "clusters": CLUSTERS, "moves": [(0, 1, 0, 1)]}
    with pytest.raises(error, match=message):
        tfs.Exchange.from_moves(**arguments | changes)
