"""However a wrapper reaches a result, it is read whole, and its private samples stay."""

import functools
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from privacy import send_half
from silo_job import from_all_ranks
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


def assert_read_whole(wrapped, result):
    sampler = tfs.DistributedShardSampler(wrapped)
    assert sorted(wrapped[index] for index in sampler) == sorted(result)


def assert_whole_and_refused(wrapped, result):
    assert_read_whole(wrapped, result)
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
    this.GLOBAL = result_of(rank)
    for wrapped in (ThroughAGlobal(), Reads(lambda index: this.GLOBAL[index])):
        assert_whole_and_refused(wrapped, GLOBAL)


def check_a_result_that_is_only_nearby_changes_nothing(rank, world_size, folder):
    trainer = Trainer(result_of(rank))
    for shared in (
        tfs.TransformedDataset(range(SIZE), trainer.normalise),
        Reads(int, owner=trainer),
    ):
        read = from_all_ranks(list(tfs.DistributedShardSampler(shared)))
        assert sorted(index for each in read for index in each) == list(range(SIZE))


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
