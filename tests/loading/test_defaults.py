"""With no option given, a loader reads every sample, and new ones in each pass."""

from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler
every_loader = pytest.mark.parametrize("make", [tfs.ShardLoader, tfs.make_loader])


def read(batches):
    return [index for batch in batches for index in batch.tolist()]


def order(epoch, size=100, **options):
    sampler = Sampler(size, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


@every_loader
def test_the_short_batch_is_kept_unless_it_is_dropped(make):
    assert sorted(read(make(range(100), 64))) == list(range(100))
    assert read(make(range(1_000), 64, shuffle=False)) == list(range(1_000))
    assert len(read(make(range(100), 64, drop_last=True))) == 64
    shards = tfs.partition.iid(1_500, 100, sizes=np.arange(1, 101))
    turns = tfs.ClientSchedule(shards, 100).round(0)
    seen = [read(make(range(1_500), 32, sampler=turn.sampler)) for turn in turns]
    assert sorted(chain(*seen)) == list(range(1_500))


def test_padded_and_uneven_ranks_read_every_sample():
    padded, real, uneven = tfs.PaddedDataset(range(1_001)), [], []
    for rank in range(2):
        loader = tfs.ShardLoader(padded, 64, sampler=Sampler(padded, 2, rank, tail="pad"))
        real += read(batch[is_real] for batch, is_real in loader)
        sampler = Sampler(1_001, 2, rank, tail="uneven")
        uneven += read(tfs.ShardLoader(range(1_001), 64, sampler=sampler))
    assert sorted(real) == sorted(uneven) == list(range(1_001))


@every_loader
def test_each_pass_reads_a_new_epoch_until_the_user_sets_one(make):
    loader = make(range(100), 10, seed=3)
    assert [read(loader), read(islice(loader, 2))] == [order(0, seed=3), order(1, seed=3)[:20]]
    counted = [batch for _, batch in zip(range(len(loader)), loader, strict=False)]
    assert read(counted) == order(2, seed=3)
    loader.sampler.set_epoch(7)
    assert read(loader) == read(loader) == order(7, seed=3)


@pytest.mark.parametrize(
    ("one_round", "least"),
    [
        (lambda loader: islice(loader, 20), 990),
        (lambda loader: islice(loader.forever(), 2), 1_000),
        (lambda loader: [next(iter(loader))], 350),
    ],
)
def test_short_rounds_see_new_samples(one_round, least):
    loader = tfs.ShardLoader(range(1_000), 10)
    assert len({index for _ in range(50) for index in read(one_round(loader))}) >= least


def test_balanced_passes_reach_all_of_a_common_label():
    sampler = Sampler(1_000, balance=np.arange(1_000) < 100)
    loader = tfs.ShardLoader(range(1_000), 100, sampler=sampler)
    assert len({index for _ in range(15) for index in read(loader)}) == 1_000


def test_a_peek_on_one_rank_leaves_the_ranks_in_step():
    loaders = [tfs.ShardLoader(range(100), 10, sampler=Sampler(100, 2, r)) for r in range(2)]
    for _ in range(3):
        kept = iter(loaders[0])
        next(kept)
        assert sorted(read(loaders[0]) + read(loaders[1])) == list(range(100))
        assert loaders[0].state_dict() == loaders[1].state_dict()


def test_torchs_sampler_is_advanced_too_until_its_user_sets_one():
    sampler, epochs = DistributedSampler(range(9), 1, 0), []
    loader = tfs.ShardLoader(range(9), 3, sampler=sampler)
    for named in (None, None, 5, None):
        if named is not None:
            sampler.set_epoch(named)
        assert read(loader) == list(sampler)
        epochs.append(sampler.epoch)
    assert epochs == [0, 1, 5, 5]


@every_loader
@pytest.mark.parametrize("options", [{}, {"layout": "block"}, {"blocks": 2}, {"shuffle": False}])
def test_evaluation_adds_no_repeats_unless_a_tail_was_named(make, options):
    def scored(**tail):
        samplers = [Sampler(10, 4, rank, **options, **tail) for rank in range(4)]
        loaders = [make(range(10), 4, train=False, sampler=each) for each in samplers]
        return sorted(chain(*map(read, loaders)))

    assert scored() == list(range(10))
    assert len(scored(tail="repeat")) == 12


@pytest.mark.filterwarnings("ignore:the ranks hold")
@pytest.mark.parametrize(
    "batched",
    [lambda s: BatchSampler(s, 2, False), lambda s: tfs.TokenBatchSampler(s, [1] * 10, 2)],
)
def test_evaluation_through_a_batch_sampler_adds_no_repeats_and_follows_its_epoch(batched):
    shards, seen = tfs.Partition.from_indices([range(7), range(7, 10)]), []
    for rank in range(2):
        sampler = Sampler(10, 2, rank, partition=shards)
        loader = tfs.ShardLoader(range(10), train=False, batch_sampler=batched(sampler))
        loader.load_state_dict(
            tfs.ShardLoader(range(10), batch_sampler=batched(sampler)).state_dict()
        )
        sampler.set_epoch(4)
        seen += read(loader)
        assert (sampler.tail, loader.batch_sampler.sampler.epoch) == ("repeat", 4)
    assert sorted(seen) == list(range(10))


class KnowsEpoch:
    epoch = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_epoch_reaches_a_dataset_that_wants_it(workers):
    dataset = KnowsEpoch()
    loader = tfs.ShardLoader(Subset(dataset, [0, 1]), 2, **workers)
    assert read(loader) + read(loader) == [0, 0, 1, 1]
    loader.set_epoch(5)
    assert (dataset.epoch, read(loader)) == (5, [5, 5])
    loader.sampler.set_epoch(0)
    assert read(loader) == [0, 0]


def test_under_a_sampler_without_epochs_the_user_may_set_the_datasets():
    dataset = KnowsEpoch()
    dataset.set_epoch(7)
    assert read(tfs.ShardLoader(dataset, 2, sampler=[0, 1])) == [7, 7]


def test_passes_reshuffle_a_dataset_but_evaluation_and_peeks_leave_it():
    dataset = tfs.ReshuffledDataset(tfs.ArrayDataset(np.arange(12)), 1.0)
    training, testing = tfs.ShardLoader(dataset, 3), tfs.ShardLoader(dataset, 5, train=False)
    for epoch in range(3):
        for step, _ in enumerate(training):
            if step == 2:
                next(iter(training))
                assert read(testing) == [sample.item() for sample in dataset]
            assert dataset.epoch == epoch
    dataset.close()


class Shifted(tfs.ArrayDataset):
    shift = 0

    def __getitem__(self, index):
        return super().__getitem__(index) + self.shift


def test_worker_init_fn_finds_the_dataset_itself():
    def shift(_):
        dataset = get_worker_info().dataset
        assert isinstance(dataset, Shifted)
        assert (len(dataset), dataset[1].item()) == (3, 1)
        dataset.shift = 100

    options = {"train": False, "num_workers": 1, "worker_init_fn": shift}
    assert read(tfs.ShardLoader(Shifted(np.arange(3)), 2, **options)) == [100, 101, 102]


def test_one_clients_dataset_is_not_split_unasked(monkeypatch, tmp_path):
    data = TensorDataset(torch.zeros(200, 2), torch.arange(200) % 2)
    clients = tfs.preprocess(
        data, data, partitioner=lambda labels: tfs.partition.iid(labels, 2), cache_dir=tmp_path
    ).clients
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for own in (clients[1], tfs.TransformedDataset(clients[1], torch.neg)):
        with pytest.raises(ValueError, match=r"one client's.*num_replicas=1.*num_replicas=2"):
            tfs.make_loader(own, 10)
    assert [len(Sampler(clients[1], ranks)) for ranks in (1, 2)] == [100, 50]
    assert len(Sampler(clients[1], local_sizes=[100, 100])) == 100
    assert len(Sampler(clients[0] + clients[1])) == 100


@pytest.mark.parametrize(
    "column",
    [
        torch.rand(20, 3, 2, 2).to(memory_format=torch.channels_last),
        torch.rand(3, 20).T.bfloat16(),
        torch.rand(20, 2, requires_grad=True),
        torch.rand(20) < 0.5,
        torch.arange(20).to(torch.uint16),
    ],
)
def test_a_tensor_dataset_gives_the_batches_of_a_stock_loader(column):
    labels = torch.arange(20)
    part = TensorDataset(column, labels)
    for dataset in (part, Subset(part, [-1, 4, 4, 0, 7]), part + part):
        stock = torch.utils.data.DataLoader(dataset, 3, sampler=list(Sampler(dataset)))
        for ours, theirs in zip(tfs.ShardLoader(dataset, 3, seed=0), stock, strict=True):
            assert type(ours) is type(theirs)
            assert ours[0].requires_grad == theirs[0].requires_grad
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            assert ours[0].is_contiguous()
            labels += 1  # The next batch must show it.
