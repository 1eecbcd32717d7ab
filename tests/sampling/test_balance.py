from itertools import chain

import numpy as np
import pytest
from scipy import stats

import torchfedshard as tfs


def assert_balanced(epoch, source, labels, cap):
    assert len(epoch) == len(source)
    assert set(epoch) <= set(source)
    draws = np.bincount(epoch, minlength=len(labels))[source]
    by_label = [draws[labels[source] == label] for label in np.unique(labels[source])]
    assert all(np.ptp(repeats) <= 1 for repeats in by_label)
    assert cap is None or draws.max() <= cap
    most = max(repeats.sum() for repeats in by_label)
    assert all(repeats.sum() >= most - 1 or (repeats == cap).all() for repeats in by_label)


@pytest.mark.parametrize("cap", [None, 1, 2, 7, 100, 2**63 - 1])
@pytest.mark.parametrize("seed", range(4))
def test_labels_are_drawn_evenly_up_to_the_cap(read, cap, seed):
    rng = np.random.default_rng(seed)
    labels = rng.zipf(1.6, size=[6, 60, 600, 36_000][seed]) % 300
    size, options = len(labels), {"balance": labels, "max_repeats": cap}
    assert_balanced(list(chain(*read(size, 3, **options))), np.arange(size), labels, cap)
    shards = tfs.partition.dirichlet(labels, 2, alpha=0.5, seed=seed)
    epochs = read(size, 2, partition=shards, tail="uneven", **options)
    for epoch, members in zip(epochs, shards, strict=True):
        assert_balanced(epoch, members, labels, cap)


def test_a_rare_label_does_not_swamp_the_epoch():
    labels = ["rare"] + ["common", "usual"] * 3_000
    sampler = tfs.DistributedShardSampler(len(labels), balance=labels, max_repeats=25)
    assert list(sampler).count(0) == 25
    assert list(tfs.DistributedShardSampler(len(labels), balance=labels)).count(0) == 50


def test_each_epoch_picks_other_members_and_favours_none():
    labels = np.repeat([0, 1, 2], [3, 5, 12])  # 20 draws: no label's share is whole.
    sampler = tfs.DistributedShardSampler(20, balance=labels)
    epochs = np.array([sampler.set_epoch(epoch) or list(sampler) for epoch in range(2_000)])
    expected = (2_000 * 20 / 3 / np.bincount(labels))[labels]
    assert np.abs(np.bincount(epochs.ravel()) - expected).max() < 90
    assert stats.chisquare(np.bincount(labels[epochs[:, 0]])).pvalue > 1e-3


def test_local_labels():
    labels = np.array([0] * 8 + [1] * 2)
    sampler = tfs.DistributedShardSampler(10, 2, 1, local_sizes=[4, 10], balance=labels)
    other = tfs.DistributedShardSampler(4, 2, 0, local_sizes=[4, 10], balance=[5, 5, 5, 6])
    assert other.state_dict() == sampler.state_dict()
    assert_balanced(list(sampler), np.arange(10), labels, None)
