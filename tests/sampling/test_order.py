import json
import subprocess
import sys
from collections import Counter
from itertools import islice
from math import factorial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DistributedSampler

import torchfedshard as tfs


def order(size, epoch=0, seed=0, count=None):
    sampler = tfs.DistributedShardSampler(size, seed=seed)
    sampler.set_epoch(epoch)
    return np.fromiter(islice(sampler, count), dtype=np.int64)


def many_orders(size, epochs, count=None):
    sampler = tfs.DistributedShardSampler(size, num_samples=count)
    return np.array([sampler.set_epoch(epoch) or list(sampler) for epoch in range(epochs)])


@pytest.mark.parametrize("bits", [1, 2, 5, 12, 13, 14, 15, 16, 19])
def test_is_a_permutation_round_powers_of_two(bits):
    for size in (2**bits - 1, 2**bits, 2**bits + 1):
        assert np.array_equal(np.sort(order(size)), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_small_orders_are_equally_likely(size):
    frequencies = Counter(map(tuple, many_orders(size, 6_000)))
    assert len(frequencies) == factorial(size)
    assert stats.chisquare(list(frequencies.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [4_097, 5_000, 2**16, 2**33, 2**62 + 3])
def test_positions_are_uniform_and_independent_over_epochs(size):
    first = many_orders(size, 3_000, count=3)
    for values in (
        first[:, 0],
        (first[:, 1] - first[:, 0]) % size,
        (first[:, 2] - first[:, 0]) % size,
    ):
        assert stats.kstest(values / size, "uniform").pvalue > 1e-3
        assert stats.chisquare(np.bincount(values % 16)).pvalue > 1e-3


def test_odd_and_even_permutations_both_occur():
    def is_odd(permutation):
        cycle_of = np.arange(len(permutation))
        for _ in range(13):
            cycle_of, permutation = (
                np.minimum(cycle_of, cycle_of[permutation]),
                permutation[permutation],
            )
        return (len(permutation) - len(set(cycle_of))) % 2

    # This size needs no cycle walking, which would hide a network that is always even.
    assert 70 < sum(map(is_odd, many_orders(33 * 128, 200))) < 130


@pytest.mark.parametrize("lag", [1, 2, 8, 1024, 1025])
def test_neighbours_show_no_pattern(lag):
    values = order(2**20, seed=lag)
    before, after = values[:-lag], values[lag:]
    for pairs in (
        (before >> 14) * 64 + (after >> 14),
        (before % 64) * 64 + after % 64,
        (before ^ after) % 1024,
        (after - before) % 2**20 >> 10,
        (np.arange(len(before)) % 64) * 64 + before % 64,
    ):
        assert stats.chisquare(np.bincount(pairs)).pvalue > 1e-4


def test_seed_and_epoch_are_hashed_together():
    settings = [(0, 0), (0, 1), (1, 0), (2**32, 0), (0, 2**32), (2**63, 0), (-1, 0)]
    assert len({tuple(order(50, epoch, seed)) for seed, epoch in settings}) == len(settings)
    assert order(50, np.int64(1), torch.tensor(3)).tolist() == order(50, 1, np.uint64(3)).tolist()
    assert order(50, np.int64(1), np.int64(3)).tolist() == order(50, 1, 3).tolist()


@pytest.mark.parametrize("size", [2**33, 2**62 + 3, 2**63 - 1])
def test_huge_sizes(size, samplers):
    whole = order(size, count=30_000)
    assert len(set(whole)) == len(whole)
    assert 0 <= whole.min() < size * 0.99 < whole.max() < size
    for rank, sampler in enumerate(samplers(size, 3)):
        assert len(sampler) == -(-size // 3)
        assert list(islice(sampler, 10_000)) == whole[rank::3].tolist()
    for tail, last in (("repeat", 4 - size % 5), ("pad", size)):
        sampler = tfs.DistributedShardSampler(size, 5, 4, shuffle=False, tail=tail)
        sampler.load_state_dict(sampler.state_dict(consumed=len(sampler) - 1))
        assert list(iter(sampler)) == [last]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_memory_does_not_grow_with_the_dataset():
    script = """
import itertools, re, torchfedshard as tfs
def peak(): return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
Sampler = tfs.DistributedShardSampler
before = peak()
assert sum(1 for _ in Sampler(20_000_000, 64, 5)) == 312_500
assert sum(1 for _ in itertools.islice(Sampler(10**12, 8, 5), 10**6)) == 10**6
print(peak() - before)
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert int(job.stdout) < 16_000  # Kilobytes.


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_torch_order_equals_torch(read, shuffle, drop_last):
    for size, ranks, seed, epoch in [
        (3, 7, 0, 0),
        (10, 4, -5, 2),
        (12, 4, 2**40, 1),
        (40_001, 2, 1, 7),
    ]:
        if drop_last and size < ranks:
            continue
        options = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        theirs = [DistributedSampler(range(size), ranks, r, **options) for r in range(ranks)]
        expected = [sampler.set_epoch(epoch) or list(sampler) for sampler in theirs]
        assert read(size, ranks, epoch, order="torch", **options) == expected


def test_outputs_recorded_from_mindspore(read):
    cases = json.loads(Path(__file__).with_name("mindspore-vectors.json").read_text())["cases"]
    assert len(cases) == 1_260
    for case in cases:
        size, ranks = case["n"], case["num_shards"]
        options = {name: case[name] for name in ("layout", "num_padded", "num_samples", "shuffle")}
        options |= {"order": "mindspore", "seed": 5489 if case["seed"] is None else case["seed"]}
        options["offset"] = None if case["offset"] == -1 else case["offset"]
        if "error" in case or not -1 <= case["offset"] <= ranks:
            with pytest.raises(ValueError, match=r"num_padded|offset|no samples"):
                tfs.DistributedShardSampler(size, ranks, 0, **options)
            continue
        for epoch, expected in enumerate(case["shards"] if case["shuffle"] else [case["shards"]]):
            shards = read(size, ranks, epoch, **options)
            assert [[i if i < size else -1 for i in shard] for shard in shards] == expected, case
            if "batches" in case:
                assert [len(shard) // case["batch_size"] for shard in shards] == case["batches"]


@pytest.mark.parametrize("name", ["native", "torch", "mindspore"])
def test_ignores_the_default_device_and_the_global_generator(read, name):
    torch.manual_seed(12_345)
    state = torch.get_rng_state()
    expected = read(20, 2, order=name)
    with torch.device("meta"):
        assert read(20, 2, order=name) == expected
    assert torch.equal(state, torch.get_rng_state())
    assert {type(index) for index in expected[0]} == {int}
