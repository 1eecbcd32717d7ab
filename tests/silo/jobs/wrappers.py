"""However a wrapper reaches a result, it is never split, and its private samples stay."""

import functools
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from privacy import send_half
from silo_job import Wrapper, from_all_ranks
from torch.utils.data import Dataset, Subset
from torchvision.transforms import Compose, Lambda

import torchfedshard as tfs

SIZE = 12
GLOBAL = None


class Reads(Dataset):
    def __init__(self, read=None, **attributes):
        vars(self).update(attributes, read=read)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.read(index)


class ThroughAnObject(Reads):
    def __getitem__(self, index):
        return self._load(index)

    def _load(self, index):
        return self.config.silo.train[index]


class ThroughAGlobal(Reads):
    def __getitem__(self, index):
        return GLOBAL[index]


class Slots:
    __slots__ = ("_train", "unset")

    @property
    def train(self):
        return self._train or self.unset


class Trainer:
    def __init__(self, dataset):
        self.dataset = dataset

    def load(self, index):
        return self.dataset[index]

    def normalise(self, value):
        return int(value)


def result_of(rank):
    own = range(100 * rank, 100 * rank + SIZE)
    return send_half(own, private=[at == 0 for at in range(SIZE)])


def assert_read_whole(wrapped, result, **options):
    sampler = tfs.DistributedShardSampler(wrapped, **options)
    assert sorted(wrapped[index] for index in sampler) == sorted(result)


def assert_whole_and_refused(wrapped, result):
    with pytest.raises(ValueError, match=r"length of a silo's .*local_sizes=.*num_replicas=4"):
        tfs.DistributedShardSampler(wrapped)
    assert_read_whole(wrapped, result, local_sizes=result.sizes)
    with pytest.raises(ValueError, match=r"behind a wrapper .* pass private="):
        send_half(wrapped)
    assert 0 not in send_half(wrapped, private=result.private).sent[:, 0]


def check_a_closure(rank, world_size, folder):
    result = result_of(rank)

    class Local(Reads):
        def __getitem__(self, index):
            return result[index]

    part = Subset(result, range(SIZE))
    for wrapped in (
        Local(),
        Reads(lambda index: result[index]),
        Reads(lambda index, data=part: data[index]),
        Reads(result.__getitem__),
        Reads(functools.partial(Trainer.load, Trainer(result))),
        tfs.TransformedDataset(range(SIZE), lambda index: result[index]),
        Reads(torch.no_grad()(lambda index: result[index])),
        Reads(Compose([Lambda(lambda index: result[index])])),
    ):
        assert_whole_and_refused(wrapped, result)


def check_a_plain_object(rank, world_size, folder):
    result, slots = result_of(rank), Slots()
    slots._train = result
    for silo in (SimpleNamespace(train=result), slots):
        assert_whole_and_refused(ThroughAnObject(config=SimpleNamespace(silo=silo)), result)
    assert_whole_and_refused(Reads(Trainer(result).load), result)


def check_a_global_variable(rank, world_size, folder):
    this = sys.modules[__name__]
    with mock.patch.object(this, "GLOBAL", result_of(rank)):
        for wrapped in (ThroughAGlobal(), Reads(lambda index: this.GLOBAL[index])):
            assert_whole_and_refused(wrapped, GLOBAL)


def assert_split(sampler):
    read = from_all_ranks(list(sampler))
    assert sorted(index for each in read for index in each) == list(range(len(sampler.dataset)))


def check_a_result_that_is_only_nearby(rank, world_size, folder):
    trainer = Trainer(result_of(rank))
    for shared in (
        tfs.TransformedDataset(range(SIZE), trainer.normalise),
        Reads(int, owner=trainer),
    ):
        assert_split(tfs.DistributedShardSampler(shared, world_size))
    scaled = tfs.TransformedDataset(range(2 * SIZE), lambda value: value / len(trainer.dataset))
    assert_split(tfs.DistributedShardSampler(scaled))
    assert sum(map(len, tfs.ShardLoader(scaled, 4))) == 2 * SIZE // world_size
    assert_split(tfs.DistributedShardSampler(Subset(range(2 * SIZE), range(SIZE))))


def check_a_loader_sees_a_result_that_is_read_under_a_split(rank, world_size, folder):
    result = result_of(rank)
    longer = tfs.TransformedDataset(range(2 * SIZE), lambda index: result[index % SIZE])
    arrays = tfs.ArrayDataset(torch.arange(2 * SIZE), batch_transform=lambda rows: rows + result[1])
    for dataset, options in (
        (longer, {}),
        (longer, {"num_workers": 1, "multiprocessing_context": "fork"}),
        (arrays, {}),
    ):
        with pytest.raises(ValueError, match=r"reads a silo's .*local_sizes=.*num_replicas=4"):
            next(iter(tfs.ShardLoader(dataset, 3, **options)))
        assert len(list(tfs.ShardLoader(dataset, 3, num_replicas=world_size, **options))) == 2


def check_an_audit_asks_whose_samples_a_closure_reads(rank, world_size, folder):
    result = result_of(rank)
    audited = tfs.AuditedDataset(Reads(lambda index: result[index]))
    list(map(audited.__getitem__, range(SIZE)))
    with pytest.raises(ValueError, match=r"pass shared=False .* or shared=True"):
        audited.report()
    assert audited.report(shared=False).once == SIZE * world_size


def check_the_sampler_and_the_mask_see_through_an_attribute(rank, world_size, folder):
    result = result_of(rank)
    for wrapped in (Wrapper(result), Reads(result.__getitem__, parts=[{"train": result}])):
        assert_read_whole(wrapped, result)
        with pytest.raises(ValueError, match=r"behind a wrapper .* pass private="):
            send_half(wrapped)


def check_the_sampler_and_the_mask_see_through_a_transform(rank, world_size, folder):
    result = result_of(rank)
    assert_read_whole(tfs.TransformedDataset(result, int), result)
    again = send_half(tfs.TransformedDataset(result, str))
    assert (again[0], again.origin[0].tolist()) == (str(100 * rank), [rank, 0])
    assert again.private.tolist() == result.private.tolist()
    assert [int(value) for value in again] == (again.origin @ [100, 1]).tolist()


def check_the_sampler_moves_a_transformed_reshuffle(rank, world_size, folder):
    with closing(tfs.ReshuffledDataset([rank] * SIZE, 1)) as data:
        loader = tfs.ShardLoader(tfs.TransformedDataset(data, float), 4)
        loader.set_epoch(2)
        assert sorted(value for batch in loader for value in batch.tolist()) == sorted(data)
        assert (data.epoch, len(set(data)) > 1) == (2, True)
