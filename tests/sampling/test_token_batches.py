import copy
import json
import pickle
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchfedshard as tfs

Sampler, Tokens = tfs.DistributedShardSampler, tfs.TokenBatchSampler
LENGTHS = np.random.default_rng(0).integers(1, 30, 200)


def job(lengths, ranks, max_tokens, padded=True, **options):
    samplers = [Sampler(len(lengths), ranks, rank, **options) for rank in range(ranks)]
    return [Tokens(sampler, lengths, max_tokens, padded=padded) for sampler in samplers]


def costs(lengths, epochs, padded):
    cost = (lambda own: own.max() * len(own)) if padded else np.sum
    return np.array([[cost(lengths[batch]) for batch in batches] for batches in epochs])


def samples(epochs):
    return sorted(chain(*chain(*epochs)))


def long_tailed(size):
    return np.random.default_rng(0).lognormal(5, 1, size).clip(1, 4_096).astype(np.int64)


def fewest_padded(lengths, max_tokens):
    ascending, fewest = sorted(lengths), [0]
    for end, length in enumerate(ascending, start=1):
        fewest.append(1 + min(fewest[max(0, end - max_tokens // length) :]))
    return fewest[-1]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_every_sample_once_in_equal_steps_under_the_budget(seed, padded):
    rng = np.random.default_rng(seed)
    ranks, longest = int(rng.integers(1, 7)), int(rng.choice([3, 50, 10**6]))
    lengths = rng.integers(rng.integers(1, longest), longest + 1, rng.integers(1, 150))
    max_tokens = int(longest * rng.choice([1, 1.5, 2.5, 8, 1_000]))
    tokens = job(lengths, ranks, max_tokens, padded)
    epochs, steps = [list(each) for each in tokens], len(tokens[0])
    assert [len(each) for each in tokens] == [len(each) for each in epochs] == [steps] * ranks
    assert costs(lengths, epochs, padded).max() <= max_tokens
    assert sorted(set(samples(epochs))) == list(range(len(lengths)))
    assert len(samples(epochs)) == max(len(lengths), steps * ranks)
    fewest = -(-fewest_padded(lengths, max_tokens) // ranks)
    assert steps == fewest if padded else steps <= fewest


def test_openchat_takes_the_least_possible_steps(public_data):
    lengths = np.array(json.loads((public_data / "openchat-lengths/lengths.json").read_text()))
    epochs = [list(each) for each in job(lengths, 8, 32_768, padded=False)]
    work = costs(lengths, epochs, padded=False)
    assert samples(epochs) == list(range(len(lengths)))
    assert work.shape == (8, 37)
    assert 0.98 * work.max() < work.min() <= work.max() <= 32_768


@pytest.mark.parametrize("padded", [False, True])
def test_long_tailed_lengths_waste_little_and_come_in_random_order(padded):
    lengths = long_tailed(50_000)
    tokens = job(lengths, 4, 16_384, padded)
    epochs = [list(each) for each in tokens]
    work = costs(lengths, epochs, padded)
    assert lengths.sum() / work.sum() > 0.97
    assert work.max(0).sum() < 1.01 * work.mean(0).sum()
    assert work.shape[1] < 1.04 * lengths.sum() / (4 * 16_384)
    longest = [lengths[batch[0]] for batch in epochs[0]]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.3
    tokens[0].set_epoch(1)
    assert not set(map(frozenset, tokens[0])) <= set(map(frozenset, chain(*epochs)))


def test_few_steps_have_equal_work_and_tight_fits_are_found():
    assert {len(batch) for each in job([10] * 100, 8, 100) for batch in each} == {6, 7}
    # Adding each sample to the lightest batch would need a third batch for these.
    assert len(job([3, 3, 2, 2, 2], 1, 6, padded=False)[0]) == 2
    assert [len(each) for each in job([0] * 9, 1, 3)] == [3]


@pytest.mark.parametrize(
    ("tail", "steps", "reads"), [("repeat", [2, 2], 4), ("uneven", [2, 1], 3), ("drop", [1, 1], 2)]
)
def test_the_tail_rule_applies_if_samples_are_too_few(tail, steps, reads):
    epochs = [list(each) for each in job([5, 5, 5], 2, 5, tail=tail)]
    assert ([len(each) for each in epochs], len(samples(epochs))) == (steps, reads)


@pytest.mark.parametrize("layout", ["stride", "block"])
def test_a_cap_keeps_the_samplers_samples(layout):
    tokens = job(LENGTHS, 3, 60, num_samples=20, layout=layout)
    unpacked = [Sampler(200, 3, rank, num_samples=20, layout=layout) for rank in range(3)]
    assert samples(tokens) == sorted(chain(*unpacked))


def test_an_unshuffled_sampler_gives_the_same_batches_each_epoch():
    (tokens,) = job(LENGTHS, 1, 60, shuffle=False)
    assert len({(tokens.set_epoch(epoch), str(list(tokens))) for epoch in range(2)}) == 1


@pytest.mark.parametrize("tail", ["repeat", "uneven"])
@pytest.mark.parametrize("partition", [None, tfs.partition.iid(200, 3, sizes=[1, 30, 9])])
def test_resumes_on_other_ranks_again_and_again(partition, tail):
    seen, state = [], None
    for ranks, steps in [(3, 2), (2, 5), (2, 1), (5, 2), (4, None)]:
        tokens = job(LENGTHS, ranks, 60, partition=partition, tail=tail)
        for each in tokens if state else []:
            each.load_state_dict(json.loads(json.dumps(state)))
        epochs = [list(islice(each, steps)) for each in tokens]
        assert tail == "uneven" or len(set(map(len, epochs))) == 1
        state = tokens[np.argmax([len(each) for each in epochs])].state_dict()
        seen += samples(epochs)
    assert set(seen) == set(range(200))
    assert len(seen) == 200 or (partition is not None and tail == "repeat")


@pytest.mark.parametrize("workers", [0, 2])
def test_shard_loader_goes_on_for_ever_from_any_step(workers):
    def loader(workers):
        tokens = job(LENGTHS, 2, 400, weights=LENGTHS)[1]
        return tfs.ShardLoader(range(200), batch_sampler=tokens, num_workers=workers)

    first, batches, states = loader(workers), [], []
    for batch in islice(first.forever(), 14):
        batches.append(batch.tolist())
        states.append(first.state_dict())
    assert first.batch_sampler.sampler.epoch == 2
    for step, state in enumerate(states[:-1], start=1):
        resumed = loader(0)
        resumed.load_state_dict(state)
        assert resumed.batch_sampler.sampler.epoch == step // len(first)
        next(iter(resumed))
        assert [b.tolist() for b in islice(resumed.forever(), 14 - step)] == batches[step:]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_stateful_dataloader_resumes():
    first, resumed = (
        StatefulDataLoader(range(200), batch_sampler=job(LENGTHS, 1, 400)[0], num_workers=1)
        for _ in range(2)
    )
    seen = [batch.tolist() for batch in islice(first, 3)]
    resumed.load_state_dict(first.state_dict())
    assert seen + [batch.tolist() for batch in resumed] == list(job(LENGTHS, 1, 400)[0])


def test_consumed_counts_batches_and_copies_stand_alone():
    tokens, resumed = job(LENGTHS, 1, 60) + job(LENGTHS, 1, 60)
    batches = list(islice(tokens, 5))
    resumed.load_state_dict(tokens.state_dict(consumed=2))
    with pytest.raises(ValueError, match="consumed=6"):
        tokens.state_dict(consumed=6)
    for each in (copy.copy(resumed), pickle.loads(pickle.dumps(resumed)), resumed):
        assert list(islice(each, 3)) == batches[2:]


def test_batches_and_samples_are_never_mistaken_for_each_other():
    (tokens,) = job(LENGTHS, 1, 60)
    next(iter(tokens))
    with pytest.raises(ValueError, match="counts batches"):
        tokens.sampler.state_dict()
    with pytest.raises(ValueError, match="unknown to this sampler"):
        tokens.sampler.load_state_dict(tokens.state_dict())
    with pytest.raises(ValueError, match="max_tokens was 60"):
        job(LENGTHS, 1, 61)[0].load_state_dict(tokens.state_dict())
    tokens.sampler.load_state_dict(Sampler(200).state_dict(consumed=3))
    with pytest.raises(ValueError, match="counts samples"):
        list(tokens)


def test_a_rank_with_its_own_dataset_saves_its_own_state():
    def loader(rank):
        sampler = Sampler(200, 2, rank, local_sizes=[200, 200], tail="uneven")
        return tfs.ShardLoader(range(200), batch_sampler=Tokens(sampler, LENGTHS // (rank + 1), 60))

    short = loader(1)
    assert Counter(chain(*(batch.tolist() for batch in short))) == Counter(range(200))
    loader(1).load_state_dict(short.state_dict())
    with pytest.raises(ValueError, match="that of rank 1"):
        loader(0).load_state_dict(short.state_dict())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [1, 10, 1]}, ValueError, r"lengths\[1\] is 10, more than max_tokens=9"),
        ({"lengths": [1, 1, -1]}, ValueError, r"lengths\[2\] is -1"),
        ({"lengths": [1, 1]}, ValueError, "lengths has 2 entries"),
        ({"lengths": [1, 1, 1.5]}, ValueError, "lengths has 1.5"),
        ({"lengths": ["a"] * 3}, TypeError, "lengths must be integers"),
        ({"max_tokens": 0}, ValueError, "^max_tokens"),
        ({"padded": "no"}, TypeError, "^padded"),
        ({"sampler": DistributedSampler(range(3), 1, 0)}, TypeError, "^sampler must be"),
        ({"sampler": Sampler(3, num_padded=1)}, ValueError, "num_padded"),
        ({"sampler": Sampler(3, epoch_size=2**40)}, ValueError, "smaller epoch_size"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Tokens(**{"sampler": Sampler(3), "lengths": [1, 1, 1], "max_tokens": 9} | arguments)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"partition": tfs.Partition.from_indices([[0, 1], [3]])},
        {"weights": [1, 1, 0, 1]},
        {"balance": [0, 0, 1, 0], "proportions": {0: 1, 1: 0}},
    ],
    ids=["partition", "weights", "proportions"],
)
def test_a_long_sample_that_is_never_drawn_is_accepted(options, padded):
    sampler = tfs.DistributedShardSampler(4, **options)
    tokens = tfs.TokenBatchSampler(sampler, [3, 4, 99, 5], 10, padded=padded)
    assert {index for batch in tokens for index in batch} == {0, 1, 3}
    with pytest.raises(ValueError, match=r"lengths\[3\] is 11, more than max_tokens=10"):
        tfs.TokenBatchSampler(sampler, [3, 4, 99, 11], 10)


def test_a_long_sample_is_refused_in_the_epoch_whose_partition_has_it():
    sampler = tfs.DistributedShardSampler(2, partition=lambda e: tfs.Partition.from_indices([[e]]))
    tokens = tfs.TokenBatchSampler(sampler, [3, 99], 10)
    assert list(tokens) == [[0]]
    tokens.set_epoch(1)
    with pytest.raises(ValueError, match=r"lengths\[1\] is 99"):
        list(tokens)


@pytest.mark.parametrize("tokens", [[[5, 6, 7], [8, 9]], np.ones((2, 3), int)])
def test_advice_on_tokens_in_the_place_of_lengths(tokens):
    with pytest.raises(ValueError, match="pass their lengths"):
        tfs.TokenBatchSampler(tfs.DistributedShardSampler(2), tokens, 10)
