"""A batch's random draws follow from the key, the share, the pass and the step alone."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, get_worker_info

import torchfedshard as tfs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def draws(_=None):
    return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])  # noqa: NPY002


def noisy_batch(batch):
    return torch.stack([draws() for _ in batch])


SIZE = 12
DATASET = tfs.TransformedDataset(range(SIZE), draws)
KINDS = {
    "transform": {"dataset": DATASET},
    "collate_fn": {"dataset": range(SIZE), "collate_fn": noisy_batch},
    "batch_transform": {"dataset": tfs.ArrayDataset(np.arange(SIZE), batch_transform=noisy_batch)},
}
WORKERS = [{"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


def read(batches):
    return [number for batch in batches for number in batch.flatten().tolist()]


def new_loader(kind="transform", **options):
    return tfs.ShardLoader(**KINDS[kind] | {"batch_size": 3, "seed": 0} | options)


def assert_fresh(*passes):
    numbers = list(chain(*passes))
    assert len(set(numbers)) == len(numbers) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_workers_and_resumes_make_no_difference(kind):
    def run(loader):
        return islice(loader.forever(), 10)

    unbroken = read(run(new_loader(kind)))
    assert_fresh(unbroken)
    for workers in WORKERS:
        first, resumed = new_loader(kind, **workers), new_loader(kind)
        seen = read(islice(run(first), 6))
        resumed.load_state_dict(first.state_dict())
        next(iter(resumed))
        assert seen + read(islice(run(resumed), 4)) == unbroken


@pytest.mark.parametrize("stop", range(1, 6))
def test_rounds_that_set_the_same_epochs_again_draw_anew_and_resume(stop):
    def rounds(loader, epochs):
        return [(loader.set_epoch(epoch), read(loader))[1] for epoch in epochs]

    epochs = [0, 1, 0, 1, 1, 2]
    unbroken, first, resumed = rounds(new_loader(), epochs), new_loader(), new_loader()
    assert_fresh(*unbroken)
    rounds(first, epochs[:stop])
    first.set_epoch(epochs[stop])
    begun = read(islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    rest, *later = rounds(resumed, epochs[stop:])
    assert [begun + rest, *later] == unbroken[stop:]


def test_ranks_that_seed_alike_draw_differently_and_peers_alike():
    def rank_draws(rank):
        torch.manual_seed(0)
        return read(new_loader(seed=None, sampler=tfs.DistributedShardSampler(SIZE, 2, rank)))

    assert rank_draws(0) == rank_draws(0)
    assert_fresh(rank_draws(0), rank_draws(1))


def test_no_pass_repeats_the_draws_of_another():
    one_epoch = new_loader(seed=1)
    one_epoch.set_epoch(3)
    foreign = new_loader(seed=2, sampler=RandomSampler(DATASET))
    assert_fresh(*(read(each) for each in (one_epoch, one_epoch, foreign, foreign)))
    assert_fresh(*(read(new_loader(seed=None)) for _ in range(3)))
    first, second = zip(*zip(one_epoch, one_epoch, strict=True), strict=True)
    assert_fresh(read(first[1:]), read(second))


def test_a_generator_gives_the_key():
    def with_generator(seed):
        before = torch.get_rng_state()
        found = read(new_loader(seed=None, generator=torch.Generator().manual_seed(seed)))
        assert torch.get_rng_state().equal(before)
        return found

    assert with_generator(1) == with_generator(1) != with_generator(2)


@pytest.mark.parametrize("workers", [{}, WORKERS[0]])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loader_never_shifts_the_models_draws(kind, workers):
    def model_draws(batches):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)  # noqa: NPY002
        return [(draws().tolist(), np.random.randn(), torch.randn(()).item()) for _ in batches]  # noqa: NPY002

    assert model_draws(new_loader(kind, **workers)) == model_draws(range(4))


def test_the_generators_are_put_back_after_an_error():
    loader = tfs.ShardLoader(
        tfs.TransformedDataset([0], lambda zero: draws().tolist()[0] / zero), 1
    )
    before = torch.get_rng_state(), random.getstate()
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert torch.get_rng_state().equal(before[0])
    assert random.getstate() == before[1]


def test_another_thread_leaves_the_generators_unseeded():
    with ThreadPoolExecutor(1) as thread:
        assert_fresh(*(thread.submit(read, new_loader()).result() for _ in range(2)))


def test_workers_get_a_new_seed_for_each_pass():
    seeds = tfs.TransformedDataset([0], lambda _: get_worker_info().seed)
    loader = tfs.ShardLoader(seeds, 1, num_workers=1)
    loader.set_epoch(0)
    assert_fresh(read(loader), read(loader))


@pytest.mark.parametrize("kind", ["transform", "batch_transform"])
def test_a_client_in_a_cohort_has_the_draws_of_a_loader_over_its_turn(kind):
    dataset, shards = KINDS[kind]["dataset"], tfs.partition.iid(SIZE, 3, sizes=[1, 2, 3])
    schedule, stacked = tfs.ClientSchedule(shards, 3, seed=5), {}
    for step in schedule.batches(1, dataset, 4, epochs=2):
        for client, batch, mask in zip(step.clients.tolist(), step.batch, step.mask, strict=True):
            stacked.setdefault(client, []).extend(read(batch[mask]))
    loaders = {
        t.client: new_loader(kind, sampler=t.sampler, seed=None, batch_size=4)
        for t in schedule.round(1)
    }
    assert stacked == {client: read(each) + read(each) for client, each in loaders.items()}
    assert_fresh(*stacked.values())
