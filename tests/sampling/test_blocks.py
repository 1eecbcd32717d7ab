from collections import Counter
from functools import lru_cache
from itertools import chain, islice

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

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


SIZE, BLOCK, WINDOW = 40_000, 100, 8
RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(1, 100, SIZE)
PARTS = ConcatDataset([range(SIZE - 700), range(200), range(400), range(100)])
DRAWS = {
    "once": {},
    "sorted labels": {"balance": np.arange(SIZE) ** 2 // (SIZE**2 // 30)},
    "mixed labels": {"balance": RNG.geometric(0.3, SIZE)},
    "weights": {"weights": np.repeat(RNG.pareto(1, SIZE // 500), 500)},
    "parts": {"proportions": [0.6, 0.2, 0.1999, 0.0001]},
    "short epoch": {"epoch_size": 9_000},
    "long mixture": {"proportions": [1, 1, 1, 1], "epoch_size": 90_001},
    "clients": {"partition": tfs.partition.iid(SIZE, 7), "weights": RNG.random(SIZE)},
}


def job(ranks, tokens=False, state=None, **options):
    options = {"blocks": BLOCK, "tail": "uneven"} | options
    built = [tfs.DistributedShardSampler(PARTS, ranks, r, **options) for r in range(ranks)]
    built = [tfs.TokenBatchSampler(each, LENGTHS, 1_000) for each in built] if tokens else built
    for each in built:
        each.set_epoch(1)
        if state is not None:
            each.load_state_dict(state)
    return built


def flat(steps):
    return np.hstack([np.zeros(0, int), *steps]).tolist()


def reads_per_block(indices):
    load = lru_cache(2 * WINDOW)(lambda block: block)
    for index in indices:
        load(index // BLOCK)
    return load.cache_info().misses / len({index // BLOCK for index in indices})


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("draws", DRAWS)
def test_the_draws_are_those_without_blocks_through_every_change_of_ranks(draws, tokens):
    state, read, options = None, Counter(), DRAWS[draws]
    for ranks, share in [(3, 0.2), (5, 0.1), (2, 0.3), (2, 0.1), (4, None)]:
        samplers = job(ranks, tokens, state, **options)
        if tokens:
            assert len({len(each) for each in samplers}) == 1
        longest = max(samplers, key=len)
        for each in samplers:
            whole = list(each)
            assert reads_per_block(flat(whole)) <= 1.3
            assert not tokens or all(LENGTHS[b].max() * len(b) <= 1_000 for b in whole)
            steps = None if share is None else int(share * len(longest))
            read.update(flat(whole[:steps]))
        state = None if share is None else longest.state_dict(consumed=steps)
    assert read == Counter(chain(*job(3, **options | {"blocks": None})))


@pytest.mark.parametrize("draws", ["parts", "weights", "sorted labels"])
def test_a_mixture_of_few_long_blocks_is_mixed_in_every_stretch(draws):
    is_rare = np.arange(SIZE) >= SIZE - 200
    rare_parts = ConcatDataset([range(SIZE - 200), range(200)])
    options = {
        "parts": {"proportions": [1, 1]},
        "weights": {"weights": np.where(is_rare, 199, 1)},
        "sorted labels": {"balance": is_rare, "max_repeats": None},
    }[draws]
    for rank in range(8):
        own = list(tfs.DistributedShardSampler(rare_parts, 8, rank, blocks=BLOCK, **options))
        shares = is_rare[own].reshape(-1, 250).mean(axis=1)
        assert 0.35 < shares.min() <= shares.max() < 0.65


@pytest.mark.parametrize("options", [{"blocks": 10**6}, {"layout": "block"}])
def test_a_huge_epoch_resumes_on_other_ranks_without_a_table(options):
    old = tfs.DistributedShardSampler(10**11, 2, 0, **options)
    new = tfs.DistributedShardSampler(10**11, 3, 0, **options)
    new.load_state_dict(old.state_dict(consumed=5))
    assert list(islice(new, 3)) == list(islice(old, 5, 8))


def test_blocks_of_one_sample_leave_token_batches_and_draws_as_they_are():
    assert list(job(2, True, blocks=1, epoch_size=999)[0]) == list(
        job(2, True, blocks=None, epoch_size=999)[0]
    )
    assert len(job(2, True, blocks=1)[0]) == len(job(2, True, blocks=None)[0])


def test_a_rank_without_a_sample_repeats_a_token_batch():
    samplers = [tfs.DistributedShardSampler(2, 3, rank, blocks=2) for rank in range(3)]
    steps = [list(tfs.TokenBatchSampler(each, [3, 4], 9)) for each in samplers]
    assert ([len(own) for own in steps], set(flat(chain(*steps)))) == ([1, 1, 1], {0, 1})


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
        ({"blocks": 2, "epoch_size": 2**31 + 1}, ValueError, "smaller epoch_size"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tfs.DistributedShardSampler(**{"dataset": 10} | options)
