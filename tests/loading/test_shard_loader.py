"""ShardLoader: an interrupted run gives the very batches of an unbroken one."""

import io
import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import BatchSampler, Subset

import torchfedshard as tfs

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
EPOCHS = 3
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def lists(batches):
    return [batch.tolist() for batch in batches]


def train(loader):
    for epoch in range(loader.sampler.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            yield batch.tolist()


def endless(loader):
    return (batch.tolist() for batch in loader.forever())


def through_torch_save(loader, resumed, folder):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file))


def through_json(loader, resumed, folder):
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))


def through_dcp(loader, resumed, folder):
    dcp.save({"loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": resumed}, checkpoint_id=folder)


def random_job(rng):
    size, ranks = rng.randint(24, 60), rng.randint(1, 3)
    dataset = rng.choice([range(size), tfs.ArrayDataset(np.arange(size))])
    options = rng.choice(
        [
            {},
            {"layout": "block"},
            {"num_samples": 7},
            {"balance": np.arange(size) % 5 == 0},
            {"partition": tfs.partition.iid(size, ranks, sizes=np.arange(ranks) + 3)},
            {"partition": lambda epoch: tfs.partition.iid(size, ranks + 2, seed=epoch)},
        ]
    )
    options |= {"tail": rng.choice(["repeat", "drop", "uneven"]), "seed": rng.randrange(99)}
    rank, batch_size, drop_last = rng.randrange(ranks), rng.randint(1, 4), rng.random() < 0.5

    def build(make=tfs.ShardLoader, **workers):
        sampler = tfs.DistributedShardSampler(dataset, ranks, rank, **options)
        return make(dataset, batch_size, sampler=sampler, drop_last=drop_last, **workers)

    return build


@pytest.mark.parametrize("seed", range(66))
def test_an_interrupted_run_gives_the_batches_of_an_unbroken_one(seed, tmp_path):
    rng = random.Random(seed)
    build, run = random_job(rng), rng.choice([train, endless])
    stock, unbroken, ends = build(tfs.make_loader), [], []
    for epoch in range(EPOCHS):
        stock.sampler.set_epoch(epoch)
        unbroken += lists(stock)
        ends.append(len(unbroken))

    # Workers are slow to start, so few seeds have them.
    workers = [WORKERS[seed % 3], WORKERS[seed // 3 % 3]] if seed < 9 else [{}]
    stops = sorted(rng.sample([0, 1, ends[0], ends[1], ends[1] + 1, rng.randrange(ends[2])], 3))
    loader, seen = build(**workers[0]), []
    for number, stop in enumerate([*stops, len(unbroken)]):
        if rng.random() < 0.5 and stop > len(seen) and len(loader) > 1:
            next(iter(loader), None)
        seen += islice(run(loader), stop - len(seen))
        resumed = build(**workers[-1])
        save = through_dcp if seed % 11 == 0 else rng.choice([through_torch_save, through_json])
        save(loader, resumed, tmp_path / str(number))
        loader = resumed
    assert seen == unbroken
    assert list(train(loader)) == []


def loaders(size, ranks, batch_size, dataset=None, drop_last=False, **options):
    samplers = [tfs.DistributedShardSampler(size, ranks, r, **options) for r in range(ranks)]
    return [
        tfs.ShardLoader(dataset or range(size), batch_size, sampler=s, drop_last=drop_last)
        for s in samplers
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_unread_sample_is_read_once_on_other_numbers_of_ranks(seed):
    rng = random.Random(seed)
    size, state, read = rng.randint(150, 200), None, []
    for steps in (rng.randint(0, 3), rng.randint(1, 3), None):
        job = loaders(size, rng.randint(1, 5), rng.randint(1, 4), tail="uneven")
        for loader in job:
            if state is not None:
                loader.load_state_dict(state)
            read += [index for batch in lists(islice(loader, steps)) for index in batch]
        state = job[0].state_dict()
        assert steps is None or all(loader.state_dict() == state for loader in job)
    assert sorted(read) == list(range(size))


@pytest.mark.parametrize("workers", WORKERS)
def test_the_last_step_before_a_dropped_batch_resumes_in_the_next_epoch(workers):
    loader, resumed, expected = (
        tfs.ShardLoader(range(10), 4, drop_last=True, seed=0, **workers) for _ in range(3)
    )
    assert len(list(islice(loader, 2))) == 2
    resumed.load_state_dict(loader.state_dict())
    expected.set_epoch(1)
    assert resumed.sampler.epoch == 1
    assert lists(resumed) == lists(expected)


def ordered(**workers):
    return tfs.ShardLoader(range(12), 1, shuffle=False, seed=0, **workers)


def state_after(steps):
    loader = ordered()
    list(islice(loader, steps))
    return loader.state_dict()


@pytest.mark.parametrize("workers", WORKERS)
def test_a_state_holds_whenever_it_is_loaded_and_whatever_peeks(workers):
    loader = ordered(**workers)
    batches = iter(loader)
    assert next(batches).item() == 0
    loader.load_state_dict(state_after(6))
    assert next(batches).item() == 6
    assert next(iter(loader)).item() == 6
    assert next(batches).item() == 7
    assert loader.state_dict() == state_after(8)
    assert torch.cat(list(batches)).tolist() == [8, 9, 10, 11]
    assert next(batches, None) is None
    assert len(list(loader)) == 12


def test_a_loop_that_names_the_finished_epoch_gets_nothing_of_it():
    loader = ordered()
    loader.load_state_dict(state_after(12))
    loader.set_epoch(0)
    assert list(loader) == []
    loader.set_epoch(1)
    assert len(list(loader)) == 12


def test_a_new_epoch_wins_over_the_position():
    loader, resumed = ordered(), ordered()
    next(iter(loader))
    loader.set_epoch(4)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.sampler.epoch, len(list(resumed))) == (4, 12)


def test_the_samplers_own_state_follows_the_loop_and_loads():
    loader, resumed = ordered(num_workers=1), ordered()
    list(islice(loader, 5))
    resumed.load_state_dict(loader.sampler.state_dict())
    assert next(iter(resumed)).item() == 5


class FailsAtThree:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return 1 // (index - 3) * 0 + index


def test_a_batch_that_failed_is_not_counted_until_the_loop_goes_on():
    loader = tfs.ShardLoader(FailsAtThree(), 1, shuffle=False, seed=0)
    batches = iter(loader)
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert loader.state_dict() == state_after(3)
    assert next(batches).item() == 4
    assert loader.state_dict() == state_after(5)


def test_a_rank_that_ran_out_saves_only_for_itself():
    def job():
        shards = tfs.Partition.from_indices([range(3), range(3, 13)])
        return loaders(13, 2, 2, partition=shards, tail="uneven")

    short, long = job()
    short.set_epoch(0), long.set_epoch(0)
    list(islice(short, 2)), list(islice(long, 2))
    assert short.state_dict() == long.state_dict()
    list(short), list(islice(long, 3))
    with pytest.raises(ValueError, match=r"that of rank 0, which ran out.*its own"):
        job()[1].load_state_dict(short.state_dict())
    resumed = job()
    for old, new in zip((short, long), resumed, strict=True):
        new.load_state_dict(old.state_dict())
    assert [loader.sampler.epoch for loader in resumed] == [1, 0]
    assert len(list(resumed[1])) == 2

    short, long = job()
    list(islice(short.forever(), 3))
    with pytest.raises(ValueError, match="ran out"):
        long.load_state_dict(short.state_dict())


class Reversed(tfs.DistributedShardSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [3, 2, 1, 0]}, "only in a DistributedShardSampler"),
        ({"sampler": Reversed(4)}, "only in a DistributedShardSampler"),
        ({"in_order": False}, "in_order=False"),
    ],
)
def test_a_position_that_cannot_be_told_is_refused(options, message):
    loader = tfs.ShardLoader(range(4), 2, **options)
    assert sorted(torch.cat(list(islice(loader.forever(), 4))).tolist()) == [0, 0, 1, 1, 2, 2, 3, 3]
    for call in (loader.state_dict, lambda: loader.load_state_dict(state_after(1))):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("sampler_type", [tfs.DistributedShardSampler, Reversed])
def test_set_epoch_reaches_the_sampler_through_a_batch_sampler(sampler_type):
    sampler = sampler_type(9)
    loader = tfs.ShardLoader(range(9), batch_sampler=BatchSampler(sampler, 4, False))
    loader.set_epoch(5)
    assert sampler.epoch == 5
    assert [index for batch in lists(loader) for index in batch] == list(
        sampler_at(sampler_type, 5)
    )
    with pytest.raises(ValueError, match="cannot be combined with batch_size"):
        tfs.ShardLoader(range(9), 4, batch_sampler=loader.batch_sampler)


def sampler_at(sampler_type, epoch):
    sampler = sampler_type(9)
    sampler.set_epoch(epoch)
    return sampler


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "newer"),
        ({"step": 3}, "has the keys"),
        ({"point": "{"}, "damaged"),
        ({"point": "[]"}, "damaged"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ordered().load_state_dict(state_after(2) | change)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_state_resumes(repository, version):
    state = json.loads((repository / f"tests/stored/loader-state-v{version}.json").read_text())
    loader = ordered()
    loader.load_state_dict(state)
    assert loader.state_dict() == state_after(7)
    assert torch.cat(list(loader)).tolist() == [7, 8, 9, 10, 11]


def test_forever_needs_a_batch():
    loader = tfs.ShardLoader(
        range(1), 1, sampler=tfs.DistributedShardSampler(1, 2, 1, tail="uneven"), train=False
    )
    with pytest.raises(ValueError, match="no batches"):
        next(loader.forever())


def test_it_can_be_pickled_in_mid_epoch():
    loader = ordered()
    list(islice(loader, 3))
    assert pickle.loads(pickle.dumps(loader)).state_dict() == state_after(3)


class AddsHundred:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index] + 100

    def __getattr__(self, name):
        return getattr(self.dataset, name)


@pytest.mark.parametrize("make", [tfs.make_loader, tfs.ShardLoader])
def test_a_wrapper_that_forwards_attributes_is_applied(make):
    wrapper = AddsHundred(tfs.ArrayDataset(np.arange(4)))
    assert lists(make(wrapper, 2, train=False)) == [[100, 101], [102, 103]]
    assert lists(make(Subset(wrapper, [3, 0]), 2, train=False)) == [[103, 100]]


def test_a_turns_sampler_serves_the_whole_dataset_after_a_split():
    shards = tfs.Partition.from_indices([[0, 1, 2], [3, 4]])
    for turn in tfs.ClientSchedule(shards, 2).round(0):
        loader = tfs.make_loader(range(9), 8, sampler=turn.sampler, drop_last=False)
        assert sorted(next(iter(loader)).tolist()) == shards[turn.client].tolist()
