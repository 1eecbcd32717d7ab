"""Who a ClientSchedule selects."""

import numpy as np
import pytest
import scipy.stats

import torchfedshard as tfs

SIZES = np.array([1, 2, 3, 4, 10, 0, 60])
SHARDS = tfs.partition.iid(int(SIZES.sum()), len(SIZES), sizes=SIZES)
ROUNDS = 2000


def membership(schedule):
    table = np.zeros((ROUNDS, len(SIZES)), np.int64)
    for r in range(ROUNDS):
        table[r, schedule.cohort(r)] = 1
    return table


def assert_frequencies(table, probabilities):
    for count, probability in zip(table.sum(axis=0).tolist(), probabilities, strict=True):
        assert scipy.stats.binomtest(count, ROUNDS, probability).pvalue > 1e-3


@pytest.mark.parametrize(
    ("chances", "probabilities"),
    [
        (None, [0.5] * 5 + [0, 0.5]),
        ("size", [0.1, 0.2, 0.3, 0.4, 1, 0, 1]),
        ([0, 1, 2, 3, 4, 9, 5], [0, 0.2, 0.4, 0.6, 0.8, 0, 1]),
        ([1e300, 1e300, 1e-300, 2e-300, 0, 0, 1e-300], [1, 1, 0.25, 0.5, 0, 0, 0.25]),
    ],
)
def test_clients_are_selected_in_proportion_to_their_chances(chances, probabilities):
    table = membership(tfs.ClientSchedule(SHARDS, 3, chances=chances, seed=1))
    assert (table.sum(axis=1) == 3).all()
    assert_frequencies(table, probabilities)


def test_under_a_rate_clients_join_independently():
    schedule = tfs.ClientSchedule(SHARDS, rate=0.3)
    table = membership(schedule)
    assert_frequencies(table, [0.3] * 5 + [0, 0.3])
    assert_frequencies(table[:, :4] * table[:, 1:5], [0.09] * 4)
    sizes = table.sum(axis=1)
    assert_frequencies((sizes == 0)[:, None], [0.7**6])
    assert schedule.round(int(sizes.argmin())) == []
    turns = schedule.round(int(sizes.argmax()))
    held = SIZES[[turn.client for turn in turns]]
    assert [turn.weight for turn in turns] == (held / held.sum()).tolist()


@pytest.mark.parametrize("rule", [{"rate": 1}, {"clients_per_round": 3, "chances": "size"}])
def test_only_available_clients_are_selected(rule):
    schedule = tfs.ClientSchedule(SHARDS, available=lambda r: np.arange(7) < r, **rule)
    assert [schedule.cohort(r).tolist() for r in range(4)] == [[], [0], [0, 1], [0, 1, 2]]
    assert all(schedule.cohort(4 + r % 2).max() < 4 + r % 2 for r in range(2))


def test_the_partition_may_change_with_the_round():
    def shards(r):
        return tfs.partition.iid(40, 4, seed=r)

    schedule = tfs.ClientSchedule(shards, 2)
    for r in (3, 0, 1):
        turns = schedule.round(r)
        assert [sorted(turn.sampler) for turn in turns] == [
            shards(r)[turn.client].tolist() for turn in turns
        ]


def test_balance_draws_a_clients_labels_equally_often():
    labels = np.array(["rare"] * 2 + ["common"] * 20)
    (turn,) = tfs.ClientSchedule(tfs.Partition.from_indices([range(20)]), 1, balance=labels).round(
        0
    )
    assert (labels[list(turn.sampler)] == "rare").sum() == 10


def test_the_new_streams_are_pinned():
    shards = tfs.partition.iid(1000, 50, sizes=np.arange(50) + 1)
    assert tfs.ClientSchedule(shards, 4, chances="size", seed=7).cohort(5).tolist() == [
        2,
        25,
        41,
        49,
    ]
    assert tfs.ClientSchedule(shards, rate=0.1, seed=7).cohort(5).tolist() == [14, 16, 28, 31, 48]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either clients_per_round or rate"),
        ({"clients_per_round": 1, "rate": 0.5}, ValueError, "either clients_per_round or rate"),
        ({"rate": 1.5}, ValueError, "^rate must be at most 1"),
        ({"rate": 0.5, "chances": "size"}, ValueError, "cannot be combined with rate"),
        ({"clients_per_round": 1, "chances": "large"}, ValueError, "^chances must be one of"),
        ({"clients_per_round": 1, "chances": [1, 2]}, ValueError, "^chances must have shape"),
        ({"clients_per_round": 1, "chances": -SIZES}, ValueError, "not negative"),
        ({"clients_per_round": 1, "chances": SIZES == 0}, ValueError, "chances are 0"),
        ({"rate": 1, "available": [True] * 7}, TypeError, "^available must be a function"),
        ({"rate": 1, "available": lambda r: range(7)}, ValueError, "one bool for each of the 7"),
        ({"rate": 1, "balance": [0, 1]}, ValueError, "^balance has 2 labels"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tfs.ClientSchedule(SHARDS, **options).round(0)
