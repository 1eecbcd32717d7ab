"""No private sample leaves through a class that reaches its result late, or hides how it does."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from privacy import send_half
from silo_job import pass_on
from torch.utils.data import Dataset, Subset, TensorDataset

import torchfedshard as tfs

SIZE, SECRET = 40, b"secret"
MASK = np.arange(SIZE) % 2 == 1


def own_samples(rank):
    return [(SECRET if MASK[at] else b"public") + bytes([rank, at]) for at in range(SIZE)]


def stored_result(rank, folder):
    """Nothing moves, so the result has the positions of ``MASK``."""
    return tfs.exchange_samples(
        own_samples(rank), [0] * SIZE, max_moves=0, private=MASK, store=folder
    )


class OpensLate(Dataset):
    def __init__(self, rank, folder):
        self.arguments, self.result = (folder, own_samples(rank)), None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if self.result is None:
            self.result = self.open()
        return self.result[index]

    def open(self):
        return tfs.open_store(*self.arguments)


class CopiesLate(OpensLate):
    def open(self):
        return list(super().open())


class OpensForEachRead(OpensLate):
    def __getitem__(self, index):
        return self.open()[index]


class SwallowsErrors(OpensLate):
    def __getitem__(self, index):
        with suppress(BaseException):
            return super().__getitem__(index)
        return b""


class ReadsOnAThread(OpensLate):
    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().__getitem__, index).result()


class ReadsByLoader(OpensLate):
    def __getitem__(self, index):
        return next(iter(tfs.make_loader(self.open(), None, batch_sampler=[[index]], seed=0)))[0]


LATE = OpensLate, CopiesLate, OpensForEachRead, SwallowsErrors, ReadsOnAThread, ReadsByLoader


class Weak(Dataset):
    def __init__(self, result):
        self.reference = weakref.ref(result)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.reference()[index]


@contextmanager
def refused_before_a_secret_is_sent():
    sent, deliver = bytearray(), dist.all_to_all_single

    def recorded(received, source, *arguments, **options):
        sent.extend(source.numpy().tobytes())
        return deliver(received, source, *arguments, **options)

    with (
        mock.patch.object(dist, "all_to_all_single", recorded),
        pytest.raises(ValueError, match=r"pass private=|on rank 0: ValueError"),
    ):
        yield
    assert sent
    assert SECRET not in sent


def check_a_store_that_is_opened_late(rank, world_size, folder):
    stored_result(rank, folder)
    for kind in LATE:
        with refused_before_a_secret_is_sent():
            pass_on(kind(rank, folder), chunk_bytes=1024)
        with refused_before_a_secret_is_sent():  # The rank without such a class fails too.
            pass_on(kind(rank, folder) if rank == 0 else [b""] * SIZE, store=folder / "second")
        with pytest.raises(ValueError, match="pass private="):
            tfs.ReshuffledDataset(kind(rank, folder), 0.5)


def check_a_cache_hides_no_private_row(rank, world_size, folder):
    """Behind a class of the user's, a read from the full cache does not reach the store."""
    stored_result(rank, folder)
    cached = tfs.TransformedDataset(
        OpensForEachRead(rank, folder), lambda it: it, cache_bytes=2**20
    )
    list(cached)
    for dataset in (cached, Weak(cached)):
        with refused_before_a_secret_is_sent():
            pass_on(dataset, private=np.zeros(SIZE, bool))


def check_the_right_mask_is_accepted(rank, world_size, folder):
    stored_result(rank, folder)
    for kind in (each for each in LATE if each is not CopiesLate):
        store = folder / kind.__name__
        result = send_half(kind(rank, folder), private=MASK, store=store)
        assert [sample for sample in result if sample[-2] != rank] == own_samples(1 - rank)[::2]
        with closing(tfs.ReshuffledDataset(kind(rank, folder), 1, private=MASK)) as data:
            data.set_epoch(1)
            arrivals = [sample for sample in data if sample[-2] != rank]
            assert {sample[:-2] for sample in arrivals} == {b"public"}


def check_a_wrong_mask_is_noticed_when_the_sample_is_read(rank, world_size, folder):
    """The mask misses one private sample, which the first trial reads do not touch."""
    result, wrong = stored_result(rank, folder), MASK & (np.arange(SIZE) != 5)
    free = np.count_nonzero(~wrong) / SIZE
    transition = np.eye(2)[[1 - rank]] * free
    for dataset in (Weak(result), SwallowsErrors(rank, folder), ReadsOnAThread(rank, folder)):
        with refused_before_a_secret_is_sent():
            tfs.exchange_samples(dataset, [0] * SIZE, transition=transition, private=wrong)
        pooled = tfs.exchange_samples(
            dataset, [0] * SIZE, transition=np.eye(2)[[rank]] * free, private=wrong
        )
        with refused_before_a_secret_is_sent():
            pooled.gather_pool()

    def read_epochs(data):
        for epoch in range(1, 20):
            data.set_epoch(epoch)
            assert not any(SECRET in sample and sample[-2] != rank for sample in data)

    with (
        closing(tfs.ReshuffledDataset(Weak(result), 1, private=wrong)) as data,
        pytest.raises(ValueError, match=r"read a private sample|on rank .: ValueError"),
    ):
        read_epochs(data)


def check_a_transform_that_mixes_in_a_private_sample(rank, world_size, folder):
    result = stored_result(rank, folder)
    with refused_before_a_secret_is_sent():
        send_half(tfs.TransformedDataset(result, lambda sample: sample + result[1]))


def check_a_users_class_needs_a_mask_while_private_samples_exist(rank, world_size, folder):
    class Copied(TensorDataset):
        """It reads as its base class does, but may have been built from anything."""

    result, numbers = stored_result(rank, folder), torch.arange(4)
    for dataset in (Weak(result), Copied(numbers), Subset(Copied(numbers), [0, 1])):
        with refused_before_a_secret_is_sent():
            send_half(dataset)
        with pytest.raises(ValueError, match="pass private="):
            tfs.ReshuffledDataset(dataset, 0.5)
    for known in (TensorDataset(numbers), tfs.ArrayDataset(numbers), [1, 2, 3, 4]):
        assert len(send_half(known).sent) == 2
    assert len(send_half(Copied(numbers), private=[False] * 4).sent) == 2
    result.cycle = result
    del result
    assert len(send_half(Copied(numbers)).sent) == 2
