from itertools import chain

import numpy as np
import pytest
import torch

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler


def counts(sampler, epoch, size):
    sampler.set_epoch(epoch)
    return np.bincount(np.fromiter(sampler, np.int64), minlength=size)


@pytest.mark.parametrize("seed", range(20))
def test_each_count_is_its_expectation_rounded(read, seed):
    rng = np.random.default_rng(seed)
    size, draws = rng.integers(1, 300), int(rng.integers(1, 2_000))
    weights = rng.lognormal(0, 3, size) * (rng.random(size) < rng.random())
    weights[rng.integers(size)] = 1
    ranks = read(size, 3, seed, weights=weights, epoch_size=draws, tail="uneven")
    drawn = np.bincount(list(chain(*ranks)), minlength=size)
    assert drawn.sum() == draws
    assert np.abs(drawn - draws * weights / weights.sum()).max() < 1
    assert not drawn[weights == 0].any()


def test_counts_are_unbiased():
    weights = np.array([0.05, 0.5, 0, 1.3, 0.9, 2.25, 0.01, 0.7, 0.29, 1, 4])
    sampler, epochs, fractions = Sampler(11, weights=weights), 3_000, weights % 1
    mean = np.mean([counts(sampler, epoch, 11) for epoch in range(epochs)], axis=0)
    assert (np.abs(mean - weights) <= 4 * np.sqrt(fractions * (1 - fractions) / epochs)).all()


def test_roundings_do_not_move_in_step():
    drawn = counts(Sampler(2_000, weights=np.ones(2_000), epoch_size=1_000), 0, 2_000)
    assert 420 < drawn[::2].sum() < 580


@pytest.mark.parametrize("weight", [0.1, 1e308, 5e-324])
def test_equal_weights_give_every_sample_once(weight):
    assert (counts(Sampler(50_001, weights=np.full(50_001, weight)), 0, 50_001) == 1).all()


def test_more_weights_than_torch_takes_and_far_apart():
    weights = np.ones(2**24 + 2, dtype=np.float32)
    weights[-1] = 1e12
    drawn = np.fromiter(Sampler(len(weights), weights=weights, epoch_size=10**6), np.int64)
    light = drawn[drawn != len(weights) - 1]
    assert len(light) in (16, 17)
    assert light.max() > 2**23


def test_a_huge_epoch_needs_no_table():
    sampler = Sampler(3, weights=torch.tensor([1, 0, 3]), epoch_size=2**44, num_samples=4_000)
    assert np.allclose(counts(sampler, 0, 3), [1_000, 0, 3_000], rtol=0.1)


def test_weights_apply_within_a_client_and_are_copied(read):
    weights = np.array([1.0, 0, 2, 100, 300, 0, 0])
    shards = tfs.Partition.from_indices([[0, 1, 2], [3, 4, 5, 6]])
    ranks = read(7, 2, partition=shards, weights=weights, tail="uneven")
    assert [sorted(rank) for rank in ranks] == [[0, 2, 2], [3, 4, 4, 4]]
    sampler = Sampler(3, weights=weights[:3])
    assert weights[2] == 2
    weights[:] = 1
    assert sorted(sampler) == [0, 2, 2]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1, 1], r"weights\[1\] is -1"),
        ([1, 1, np.nan, 1], r"weights\[2\] is nan"),
        ([1, 1, 1, np.inf], r"weights\[3\] is inf"),
        ([0] * 4, "weights are all 0"),
        ([1] * 3, r"weights must have shape \(4,\)"),
        ("abcd", "weights must be numbers"),
        ([1, 1, 0, 0], "0 for every sample of client 1"),
    ],
)
def test_bad_weights_are_named_on_every_rank(weights, message):
    shards = tfs.Partition.from_indices([[0, 1], [2, 3]])
    for rank in range(2):
        with pytest.raises(ValueError, match=message):
            Sampler(4, 2, rank, partition=shards, weights=weights)


@pytest.mark.filterwarnings("error")
def test_a_sampler_in_place_of_the_dataset_is_refused():
    data = torch.utils.data
    for wrapped in (
        data.WeightedRandomSampler([0, 1], 2),
        data.SubsetRandomSampler([90, 91, 92]),
        data.RandomSampler(range(100), num_samples=3),
    ):
        with pytest.raises(ValueError, match=rf"{type(wrapped).__name__}.*weights=.*Subset"):
            tfs.DistributedShardSampler(wrapped)
    assert sorted(tfs.DistributedShardSampler(data.RandomSampler(range(3)))) == [0, 1, 2]
