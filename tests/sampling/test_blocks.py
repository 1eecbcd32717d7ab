from functools import lru_cache
from itertools import chain

import numpy as np
import pytest

import torchfedshard as tfs


@pytest.mark.parametrize("seed", range(30))
def test_each_rank_reads_a_stretch_of_blocks_window_by_window(read, seed):
    rng = np.random.default_rng(seed)
    sizes, ranks, window = rng.integers(0, 30, 25), int(rng.integers(1, 9)), rng.integers(1, 5)
    block_of, options = np.repeat(np.arange(25), sizes), {"blocks": sizes, "block_window": window}
    once = read(len(block_of), ranks, seed, tail="uneven", **options)
    assert sorted(chain(*once)) == list(range(len(block_of)))
    assert np.ptp([len(own) for own in once]) <= 1
    assert sum(len(set(block_of[own])) for own in once) < np.count_nonzero(sizes) + ranks

    for own, repeated in zip(once, read(len(block_of), ranks, seed, **options), strict=True):
        assert set(repeated) == set(own)
        load = lru_cache(int(window))(lambda block: block)
        for block in block_of[repeated]:
            load(block)
        assert load.cache_info().misses == len(set(block_of[own]))


def test_blocks_and_the_samples_of_a_window_are_shuffled_each_epoch(read):
    first, second = (np.array(read(8_000, 1, e, blocks=100, block_window=4)[0]) for e in (0, 1))
    windows = (first // 100).reshape(20, 400)
    assert {len(set(window[:50])) for window in windows} == {4}
    assert np.ptp(windows, axis=1).mean() > 30
    assert abs(np.corrcoef(first % 100, np.arange(8_000) % 400)[0, 1]) < 0.05
    assert set(first[:400]) != set(second[:400])


def test_without_shuffle_the_stretches_are_in_order(read):
    assert read(7, 3, blocks=2, shuffle=False) == [[0, 1, 2], [3, 4, 4], [5, 6, 6]]
    assert read(2, 3, blocks=5, shuffle=False) == [[0], [1], [0]]


def test_a_client_reads_its_members_block_by_block(read):
    shards = tfs.partition.iid(600, 2)
    for client, own in enumerate(read(600, 2, partition=shards, blocks=50, block_window=1)):
        assert sorted(own) == shards[client].tolist()
        assert np.count_nonzero(np.diff(np.array(own) // 50)) == 11


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocks": [4, 5]}, ValueError, "add up to 9 samples, but the dataset has 10"),
        ({"blocks": [2**63 - 1, 2**63 - 1, 12]}, ValueError, "add up to"),
        ({"blocks": [11, -1]}, ValueError, "^blocks must be sizes"),
        ({"blocks": 0}, ValueError, "^blocks must be at least 1"),
        ({"blocks": 2.5}, TypeError, "^blocks"),
        ({"blocks": 2, "block_window": 0}, ValueError, "^block_window"),
        ({"blocks": 2, "dataset": 10**12}, ValueError, "larger size"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tfs.DistributedShardSampler(**{"dataset": 10} | options)
