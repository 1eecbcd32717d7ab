import numpy as np
import pytest
from scipy import stats

import torchfedshard as tfs

SHARDS = tfs.partition.iid(3_000, 60, sizes=tfs.partition.lognormal_sizes(60, sigma=0.5))


def turns_by_rank(ranks, r, seed=0):
    return [
        tfs.ClientSchedule(SHARDS, 12, num_replicas=ranks, rank=rank, seed=seed).round(r)
        for rank in range(ranks)
    ]


def described(ranks, r, seed=0):
    turns = [turn for rank in turns_by_rank(ranks, r, seed) for turn in rank]
    return sorted((turn.client, turn.weight, list(turn.sampler)) for turn in turns)


@pytest.mark.parametrize("ranks", [2, 5, 13])
def test_a_round_is_the_same_at_any_world_size(ranks):
    assert described(ranks, 3) == described(1, 3) != described(1, 3, seed=1)


def test_turns_cover_their_clients_and_weigh_by_size():
    turns = described(1, 0)
    cohort = [client for client, _, _ in turns]
    assert cohort == sorted(set(cohort)) == tfs.ClientSchedule(SHARDS, 12).cohort(0).tolist()
    assert len(cohort) == 12
    for client, weight, order in turns:
        assert order != sorted(order) == SHARDS[client].tolist()
        assert weight == pytest.approx(len(order) / SHARDS.sizes[cohort].sum())


def test_ranks_get_balanced_work():
    loads = [sum(len(turn.sampler) for turn in rank) for rank in turns_by_rank(3, 0)]
    assert np.ptp(loads) < 0.2 * np.mean(loads)


def test_clients_are_drawn_equally_often():
    schedule = tfs.ClientSchedule(SHARDS, 3)
    drawn = np.concatenate([schedule.cohort(r) for r in range(2_000)])
    assert stats.chisquare(np.bincount(drawn)).pvalue > 1e-3


def test_orders_differ_between_rounds_and_local_epochs():
    schedule, orders = tfs.ClientSchedule(SHARDS[:1], 1), set()
    for r in range(2):
        (turn,) = schedule.round(r)
        for epoch in range(2):
            turn.sampler.set_epoch(epoch)
            orders.add(tuple(turn.sampler))
    assert len(orders) == 4


def test_empty_clients_are_passed_over_and_bad_requests_refused():
    shards = tfs.Partition.from_indices([[], [0], [], [1]])
    assert [turn.client for turn in tfs.ClientSchedule(shards, 3).round(0)] == [1, 3]
    for count in (0, 5):
        with pytest.raises(ValueError, match="clients_per_round"):
            tfs.ClientSchedule(shards, count)
    with pytest.raises(ValueError, match="no samples"):
        tfs.ClientSchedule(shards[:1], 1)
