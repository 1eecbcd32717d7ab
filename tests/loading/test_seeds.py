"""A loader's seed: the loops that people write train as they do with a stock loader."""

import copy
import json
import random
import warnings
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy(index):
    draws = torch.randint(999, ()), np.random.randint(999), random.randrange(999)  # noqa: NPY002
    return torch.tensor([index, *draws])


NOISY = tfs.TransformedDataset(range(12), noisy)


def read(batches):
    return [sample for batch in batches for sample in batch.tolist()]


def as_rank(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


@pytest.mark.parametrize("make", [tfs.ShardLoader, tfs.make_loader, DataLoader])
def test_a_loader_that_is_rebuilt_in_each_round_reaches_nearly_all_samples(make):
    torch.manual_seed(0)
    rounds = [read(islice(make(range(100), 10, shuffle=True), 2)) for _ in range(30)]
    assert len(set().union(*rounds)) >= 98


def test_the_order_follows_torchs_generator_or_the_given_one():
    def after_manual_seed(seed):
        torch.manual_seed(seed)
        return read(tfs.ShardLoader(range(50), 10))

    def with_generator(seed):
        return read(tfs.ShardLoader(range(50), 10, generator=torch.Generator().manual_seed(seed)))

    for order in (after_manual_seed, with_generator):
        assert order(1) == order(1) != order(2)


def test_two_zipped_loaders_pair_other_samples():
    pairs = zip(tfs.ShardLoader(range(50), 10), tfs.ShardLoader(range(50), 10), strict=True)
    first, second = map(read, zip(*pairs, strict=True))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


def test_a_loader_that_is_zipped_with_itself_warns_of_its_one_order():
    loader = tfs.ShardLoader(range(50), 10)
    with pytest.warns(UserWarning, match=r"zip\(loader, loader\).*two loaders"):
        assert all(torch.equal(*pair) for pair in zip(loader, loader, strict=True))


def test_several_ranks_share_the_order_of_seed_0_and_one_state(monkeypatch):
    states = []
    for rank in range(2):
        as_rank(monkeypatch, rank, 2)
        torch.manual_seed(rank)
        loader = tfs.ShardLoader(range(50), 10)
        assert read(loader) == list(Sampler(50))
        states.append(loader.state_dict())
    assert states[0] == states[1]


def test_num_replicas_1_reads_the_whole_dataset_in_a_drawn_order(monkeypatch):
    as_rank(monkeypatch, 1, 2)
    first, second = (read(tfs.ShardLoader(range(50), 10, num_replicas=1)) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert read(tfs.ShardLoader(range(5), 2, train=False, num_replicas=1)) == list(range(5))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("own_sampler", [False, True])
@pytest.mark.parametrize("stop", [2, 4, 5])
def test_an_unseeded_loader_adopts_the_order_and_the_draws_of_a_state(seed, own_sampler, stop):
    def build(seed):
        return tfs.ShardLoader(NOISY, 3, sampler=Sampler(12) if own_sampler else None, seed=seed)

    loader, resumed = build(seed), build(None)
    batches = loader.forever()
    list(islice(batches, stop))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict() == loader.state_dict()
    assert read(islice(resumed.forever(), 7)) == read(islice(batches, 7))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("own_sampler", [False, True])
def test_another_seed_refuses_the_state(seed, own_sampler):
    def build(seed):
        return tfs.ShardLoader(NOISY, 3, sampler=Sampler(12) if own_sampler else None, seed=seed)

    with pytest.raises(ValueError, match=r"seed was \d+ and is now 2"):
        build(2).load_state_dict(build(seed).state_dict())


def test_a_sampler_that_was_passed_keeps_its_seed():
    loader = tfs.ShardLoader(NOISY, 3, sampler=Sampler(12, seed=5))
    with pytest.raises(ValueError, match="and is now 5"):
        loader.load_state_dict(tfs.ShardLoader(NOISY, 3).state_dict())


def test_a_state_that_is_refused_leaves_the_seed_as_it_was():
    loader = tfs.ShardLoader(NOISY, 3)
    before = loader.state_dict()
    with pytest.raises(ValueError, match="dataset_size was 99"):
        loader.load_state_dict(tfs.ShardLoader(range(99), 3).state_dict())
    assert loader.state_dict() == before


def test_a_copied_sampler_keeps_the_order_that_it_had():
    loader = tfs.ShardLoader(range(50), 10)
    duplicate, order = copy.copy(loader.sampler), list(copy.copy(loader.sampler))
    loader.load_state_dict(tfs.ShardLoader(range(50), 10).state_dict())
    assert list(duplicate) == order != read(loader)


def test_a_drawn_order_goes_on_among_several_ranks_and_alone_again(monkeypatch):
    loader = tfs.ShardLoader(range(60), 5)
    seen, state = read(islice(loader, 3)), loader.state_dict()
    for world_size, steps in [(3, 2), (1, None)]:
        states = []
        for rank in range(world_size):
            as_rank(monkeypatch, rank, world_size)
            loader = tfs.ShardLoader(range(60), 5)
            loader.load_state_dict(state)
            seen += read(islice(loader, steps))
            states.append(loader.state_dict())
        assert all(each == states[0] for each in states)
        state = states[0]
    assert sorted(seen) == list(range(60))


def turn_loader():
    (turn,) = tfs.ClientSchedule(tfs.partition.iid(12, 1), 1, seed=4).round(2)
    return tfs.ShardLoader(NOISY, 3, sampler=turn.sampler)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("seeded", lambda: tfs.ShardLoader(NOISY, 3, seed=7)),
        ("unseeded", lambda: tfs.ShardLoader(NOISY, 3)),
        ("turn", turn_loader),
    ],
)
def test_states_without_a_seed_resume_with_the_draws_of_their_release(repository, name, build):
    stored = json.loads((repository / "tests/stored/loader-draws-v2.json").read_text())[name]
    torch.manual_seed(5)
    loader = build()
    loader.load_state_dict(stored["state"])
    assert read(loader) == stored["rest"]


def test_evaluation_draws_follow_the_seed_and_the_epoch_alone():
    loader = tfs.ShardLoader(NOISY, 3, train=False)
    first, second = read(loader), read(loader)
    assert first != second
    loader.set_epoch(0)
    assert read(loader) == read(loader) == first


@pytest.mark.parametrize("steps", [1, 2, None])
def test_new_loaders_over_one_sampler_warn_once_of_a_forgotten_set_epoch(steps):
    sampler = Sampler(50)
    loaders = (tfs.ShardLoader(range(50), 10, sampler=sampler) for _ in range(4))
    with pytest.warns(UserWarning, match="epoch 0 was read twice.*set_epoch") as caught:
        rounds = [read(islice(loader, steps)) for loader in loaders]
    assert [warning.filename for warning in caught] == [__file__]
    assert rounds[0] == rounds[3]


def test_new_loaders_do_not_warn_after_set_epoch_a_peek_or_in_evaluation():
    shuffled, ordered = Sampler(50), Sampler(50, shuffle=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for epoch in (0, 1, 1):
            shuffled.set_epoch(epoch)
            next(iter(tfs.ShardLoader(range(50), 10, sampler=shuffled)))
            seen = read(tfs.ShardLoader(range(50), 10, sampler=shuffled))
            assert read(tfs.ShardLoader(range(50), 10, sampler=shuffled, train=False)) == seen
            assert read(tfs.ShardLoader(range(50), 10, sampler=ordered)) == list(range(50))


@pytest.mark.parametrize(
    "between",
    [
        lambda: None,
        np.random.rand,
        np.random.randn,  # Every second call takes a number that NumPy has kept back.
        partial(np.random.rand, 312),  # It comes back to the same position in new words.
        partial(np.random.seed, 3),
    ],
)
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_numpys_generator_is_put_back_whatever_the_loop_draws(between, kind):
    def model_draws(steps):
        np.random.set_bit_generator(kind(0))
        drawn = [between() for step, _ in enumerate(steps) if step % 3]
        return str([drawn, np.random.randn(), np.random.rand()])  # noqa: NPY002

    original = np.random.get_bit_generator()
    try:
        assert model_draws(tfs.ShardLoader(NOISY, 1)) == model_draws(range(12))
    finally:
        np.random.set_bit_generator(original)
