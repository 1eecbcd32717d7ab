"""Turns of a fixed number of samples, and saving within a turn."""

from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
import torch

import torchfedshard as tfs

SHARDS = tfs.partition.iid(3_000, 40, sizes=tfs.partition.lognormal_sizes(40, sigma=1.5))
NOISY = tfs.TransformedDataset(range(3_000), lambda index: index + torch.rand((), dtype=float))


def samples_by_client(turns):
    return {turn.client: list(turn.sampler) for turn in turns}


@pytest.mark.parametrize("balance", [None, np.arange(3_000) % 7 == 0])
def test_every_turn_has_the_same_steps_and_each_rank_as_many_turns(balance):
    assert SHARDS.sizes.min() * 50 < 320 < SHARDS.sizes.max()
    options = {"samples_per_turn": 320, "balance": balance, "num_replicas": 2}
    for r in range(8):
        ranks = [tfs.ClientSchedule(SHARDS, 10, rank=rank, **options).round(r) for rank in range(2)]
        assert list(map(len, ranks)) == [5, 5]
        total = sum(SHARDS.sizes[turn.client] for turn in ranks[0] + ranks[1])
        for turn in ranks[0] + ranks[1]:
            batches = list(tfs.ShardLoader(range(3_000), 64, sampler=turn.sampler))
            assert list(map(len, batches)) == [64] * 5
            assert set(torch.cat(batches).tolist()) <= set(SHARDS[turn.client].tolist())
            assert turn.weight == pytest.approx(SHARDS.sizes[turn.client] / total)


def test_ten_turns_of_20_samples_read_all_200_once():
    schedule = tfs.ClientSchedule(tfs.partition.iid(200, 1), 1, samples_per_turn=20)
    seen = [index for r in range(10) for index in schedule.round(r)[0].sampler]
    assert seen != sorted(seen) == list(range(200))


@pytest.mark.parametrize(
    "who",
    [
        {"clients_per_round": 4},
        {"rate": 0.1},
        {"clients_per_round": 20, "available": lambda r: np.arange(40) % 2 == r % 2},
    ],
)
def test_a_clients_samples_take_turns_in_whichever_rounds_it_joins(who):
    schedule, reads = tfs.ClientSchedule(SHARDS, samples_per_turn=16, **who), defaultdict(Counter)
    for r in range(40):
        for client, samples in samples_by_client(schedule.round(r)).items():
            reads[client].update(samples)
            assert np.ptp([reads[client][index] for index in SHARDS[client].tolist()]) <= 1
    assert len(reads) > 30


def test_a_round_is_the_same_after_a_jump_and_on_other_ranks():
    def schedule(**ranks):
        return tfs.ClientSchedule(SHARDS, 12, samples_per_turn=16, **ranks)

    in_order, jumping = schedule(), schedule()
    rounds = [samples_by_client(in_order.round(r)) for r in range(9)]
    for r in (8, 8, 3, 4, 0, 7):
        assert samples_by_client(jumping.round(r)) == rounds[r]
    turns = [turn for rank in range(5) for turn in schedule(num_replicas=5, rank=rank).round(6)]
    assert samples_by_client(turns) == rounds[6]


def test_local_epochs_shuffle_the_same_samples():
    (turn,) = tfs.ClientSchedule(tfs.partition.iid(200, 1), 1, samples_per_turn=20).round(3)
    loader = tfs.ShardLoader(range(200), 4, sampler=turn.sampler)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (2**40, ValueError), (2.5, TypeError)]
)
def test_a_bad_samples_per_turn_is_refused(value, error):
    with pytest.raises(error, match=r"^samples_per_turn"):
        tfs.ClientSchedule(SHARDS, 4, samples_per_turn=value)


def turn_loader(r, seed=0):
    schedule = tfs.ClientSchedule(SHARDS[:1], 1, seed=seed, samples_per_turn=20)
    return tfs.ShardLoader(NOISY, 4, sampler=schedule.round(r)[0].sampler)


def test_a_turn_draws_by_the_schedules_seed_and_resumes():
    unbroken, stopped, resumed = (turn_loader(3) for _ in range(3))
    seen = list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    expected = torch.cat(list(unbroken))
    assert torch.cat(seen + list(resumed)).equal(expected)
    assert not torch.cat(list(turn_loader(3, seed=1))).frac().equal(expected.frac())


def test_a_turns_state_is_refused_elsewhere_by_client_and_round():
    loader = turn_loader(3)
    message = "turn of client 0 in round 3, but this sampler reads the turn of client 0 in round 4"
    with pytest.raises(ValueError, match=message):
        turn_loader(4).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=message):
        turn_loader(4).sampler.load_state_dict(loader.sampler.state_dict())
    with pytest.raises(ValueError, match="round 3, but this sampler reads no turn"):
        tfs.ShardLoader(NOISY, 4).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        turn_loader(3, seed=1).load_state_dict(loader.state_dict())
