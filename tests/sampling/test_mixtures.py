"""``proportions`` and ``epoch_size``."""

import tracemalloc
from itertools import chain, islice

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler


def concatenated(*sizes):
    return ConcatDataset([range(size) for size in sizes])


@pytest.mark.parametrize("by_label", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_shares_are_exact_and_members_take_turns(read, seed, by_label):
    rng = np.random.default_rng(seed)
    sizes, weights, draws = rng.integers(1, 90, 5), rng.random(5) ** 3, int(rng.integers(1, 200))
    weights[rng.integers(5)] = 0
    parts, options = np.repeat(np.arange(5), sizes), {"proportions": weights}
    if by_label:
        parts = rng.permutation(parts)
        labels = [f"part {part}" for part in parts]
        options = {"balance": labels, "proportions": {f"part {k}": weights[k] for k in range(5)}}
    expected, so_far = draws * weights / weights.sum(), np.zeros(len(parts), dtype=np.int64)
    for epoch in range(16):
        ranks = read(concatenated(*sizes), 2, epoch, epoch_size=draws, tail="uneven", **options)
        drawn = np.bincount(list(chain(*ranks)), minlength=len(parts))
        so_far += drawn
        assert np.abs(np.bincount(parts, drawn) - expected).max() < 1
        assert max(np.ptp(each[parts == k]) for k in range(5) for each in (drawn, so_far)) <= 1
    assert np.abs(np.bincount(parts, so_far) - 16 * expected).max() < 1


def test_turns_go_on_in_a_late_epoch():
    sampler, seen = Sampler(concatenated(1_000, 3), proportions=[2**0.5, 1], epoch_size=17), []
    for epoch in range(2**62 - 50, 2**62 + 50):
        sampler.set_epoch(epoch)
        seen += [index for index in sampler if index < 1_000]
    assert 990 < len(seen) == len(set(seen))


def test_every_rank_and_every_stretch_sees_the_mixture(read):
    ranks = np.array(read(concatenated(50, 10**6), 4, proportions=[1, 3], epoch_size=40_000))
    assert (ranks < 50).sum() == 10_000
    assert np.abs((ranks < 50).reshape(4, 10, -1).mean(2) - 0.25).max() < 0.055


def test_huge_parts_resume_in_constant_memory():
    tracemalloc.start()
    sampler = Sampler(concatenated(10**11, 3 * 10**11), 8, 3, proportions=[3, 1])
    sampler.set_epoch(10**6)
    sampler.load_state_dict(sampler.state_dict(consumed=10**10))
    drawn = np.array(list(islice(sampler, 2_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert 0.7 < (drawn < 10**11).mean() < 0.8
    assert drawn.max() > 3.9e11


def test_a_source_shares_its_draws_among_the_parts_that_it_has(read):
    shards = tfs.Partition.from_indices([[0, 2], [1, 4]])
    options = {"proportions": [1, 3, 1, 0], "partition": shards, "epoch_size": 4}
    ranks = read(tfs.PaddedDataset(concatenated(2, 2, 1, 0)), 2, **options)
    assert [sorted(rank) for rank in ranks] == [[0, 2, 2, 2], [1, 1, 4, 4]]


def test_max_repeats_caps_balance_but_not_proportions():
    labels = [0] + [1] * 199
    assert list(Sampler(200, balance=labels, epoch_size=300)).count(0) == 50
    assert list(Sampler(200, balance=labels, proportions={0: 1, 1: 1})).count(0) == 100


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("draws", [1, 7, 20, 40, 53])
def test_epoch_size_alone_draws_all_samples_equally_often(read, draws, shuffle):
    so_far = np.zeros(20, dtype=np.int64)
    for epoch in range(9):
        ranks = read(20, 3, epoch, epoch_size=draws, shuffle=shuffle, tail="uneven")
        drawn = np.bincount(list(chain(*ranks)), minlength=20)
        so_far += drawn
        assert drawn.sum() == draws
        assert max(np.ptp(drawn), np.ptp(so_far)) <= 1


def test_a_short_epoch_is_a_random_sample_and_a_whole_one_is_the_plain_order(read):
    assert np.ptp(read(10**6, 1, epoch_size=100)) > 9e5
    assert read(5, 1, 1, epoch_size=3, shuffle=False) == [[3, 4, 0]]
    assert read(20, 2, 3, epoch_size=20) == read(20, 2, 3)


LABELS = {"balance": ["a", "a", "b", "b"]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"proportions": [1, -1]}, ValueError, r"proportions\[1\] is -1"),
        ({"proportions": [np.nan, 1]}, ValueError, r"proportions\[0\] is nan"),
        ({"proportions": [0, 0]}, ValueError, "0 for all samples"),
        ({"proportions": [1]}, ValueError, "one for each part"),
        ({"proportions": {0: 1, 1: 1}}, TypeError, "needs balance"),
        ({"proportions": [1, 1], "dataset": concatenated(4, 0)}, ValueError, "has no samples"),
        ({"proportions": [1], "dataset": 4}, ValueError, "needs a ConcatDataset"),
        (
            {"proportions": [1, 1], "dataset": Subset(concatenated(1, 1), [1, 0])},
            ValueError,
            "needs a ConcatDataset",
        ),
        (LABELS | {"proportions": [1, 1]}, TypeError, "dict from label"),
        (LABELS | {"proportions": {"a": 1, "b": 1, "c": 1}}, ValueError, r"\['c'\], which no"),
        (LABELS | {"proportions": {"a": 1}}, ValueError, r"lacks the labels \['b'\]"),
        (LABELS | {"proportions": {"a": 1, "b": -1}}, ValueError, r"\['b'\] must be at least 0"),
        (
            {"proportions": [1, 0], "partition": tfs.Partition.from_indices([[0, 1], [2, 3]])},
            ValueError,
            "every sample of client 1",
        ),
        ({"epoch_size": 0}, ValueError, "^epoch_size must be at least 1"),
        ({"epoch_size": 2**44 + 1}, ValueError, "^epoch_size must be at most"),
        ({"epoch_size": 1e3}, TypeError, "^epoch_size"),
        (LABELS | {"epoch_size": 201}, ValueError, "max_repeats=50"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Sampler(**{"dataset": concatenated(2, 2), "num_replicas": 2, "rank": 0} | options)
