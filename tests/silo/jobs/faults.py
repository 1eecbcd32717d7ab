"""What goes wrong on one of three ranks raises on all, and harms nothing."""

import errno
import os
import re
import resource
import signal
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from silo_job import Wrapper, from_all_ranks, pass_on, raises_on

import torchfedshard as tfs

SAMPLES = [bytes([index]) * 2000 for index in range(30)]
CLUSTERS = [0, 1, 2] * 10
THIRDS = np.full((3, 3), 1 / 3)


class Faulty:
    """Calls ``fault`` in place of reading sample 21, which only the transfer itself reads."""

    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return self.fault() if index == 21 else SAMPLES[index]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def raises(kind, match):
    """A ``match`` that begins with a rank is that rank's alone."""
    if own := re.match(r"(?:on )?rank (\d): (.*)", match):
        return raises_on(int(own[1]), kind, own[2])
    return pytest.raises(kind, match=match)


def assert_fails_cleanly(folder, kind, match, dataset=SAMPLES, **options):
    before = contents(folder)
    with raises(kind, match) as caught:
        pass_on(
            dataset, **{"store": folder, "chunk_bytes": 4096, "ids": range(len(dataset))} | options
        )
    assert contents(folder) == before
    return caught.value


def check_bad_arguments_on_one_rank(rank, world_size, folder):
    reads = []
    dataset = Wrapper(SAMPLES, reads.append)
    planned, given = {}, {"transition": THIRDS}
    for good, bad, kind, message in [
        (planned, {"dataset": iter(SAMPLES)}, TypeError, "on rank 1: dataset must be a map-style"),
        (planned, {"clusters": CLUSTERS[1:]}, ValueError, "on rank 1: clusters has 29 entries"),
        (planned, {"clusters": [0.5] * 30}, ValueError, "on rank 1: clusters has 0.5 at row 0"),
        (planned, {"clusters": ["a"] * 30}, TypeError, "int on rank 2 but str on rank 1"),
        (planned, {"clusters": [True] * 30}, TypeError, "bool on rank 1"),
        (planned, {"private": [0] * 30}, TypeError, "on rank 1: private must be a boolean mask"),
        (planned, {"private": [True]}, ValueError, "on rank 1: private has 1 entries"),
        (planned, {"max_moves": -1}, ValueError, "on rank 1: max_moves must be at least 0"),
        (planned, {"store": 3}, TypeError, "on rank 1: store must be"),
        (planned, {"store": __file__}, ValueError, "on rank 1: store=.* is a file"),
        (planned, {"chunk_bytes": 16}, ValueError, "on rank 1: chunk_bytes must be at least"),
        (planned, {"seed": 1}, ValueError, "seed is None on rank 0 but 1 on rank 1"),
        (planned, {"copy": True}, ValueError, "copy is False on rank 0 but True on rank 1"),
        (planned, {"max_moves": 3}, ValueError, "max_moves is None on rank 0 but 3 on rank 1"),
        (planned, {"max_latency": 3}, ValueError, "max_latency is None on rank 0"),
        (planned, {"uplink": [1, 1, 2]}, ValueError, "uplink is .* on rank 1"),
        (planned, {"links": np.eye(3)}, ValueError, "links is None on rank 0"),
        (planned, given, ValueError, "transition is None on rank 0 but 'given' on rank 1"),
        ({"keys": range(99)}, {"keys": [*range(98), 100]}, ValueError, "keys is .* on rank 1"),
        (
            {"keys": range(3)},
            {"clusters": [7] * 30},
            ValueError,
            "rank 1: keys lacks the cluster 7",
        ),
        (
            given,
            {"transition": THIRDS[1:]},
            ValueError,
            r"rank 1: transition must have shape \(3, 3",
        ),
        (given, {"transition": THIRDS * 2}, ValueError, r"rank 1: transition\[1\]\[0\] sums to 2"),
        (given, {"transition": -THIRDS}, ValueError, r"rank 1: transition\[1\]\[0\]\[0\] is -0.3"),
        (given, {"max_moves": 3}, ValueError, "on rank 1: max_moves limits the planner"),
        (given, {"private": [True] * 30}, ValueError, "on rank 1: .* only 0 are not private"),
    ]:
        arguments = {"dataset": dataset, "clusters": CLUSTERS, "store": folder} | good
        with raises(kind, message):
            tfs.exchange_samples(**arguments | (bad if rank == 1 else {}))
    assert (reads, contents(folder)) == ([], {})


def check_a_plan_that_is_refused(rank, world_size, folder):
    with raises_on(0, ValueError, r".* can be planned for groups of at most"):
        tfs.exchange_samples(range(10**5), np.arange(10**5) // 2 + rank * 10**5, max_latency=1)


def check_a_getitem_that_raises(rank, world_size, folder):
    for error in (KeyError("lost"), IndexError("lost"), StopIteration("lost")):
        dataset = Faulty(mock.Mock(side_effect=error)) if rank == 2 else SAMPLES
        message = r"on rank 2: dataset\[21\] raised \w+: '?lost"
        raised = assert_fails_cleanly(folder, RuntimeError, message, dataset)
        assert rank != 2 or raised.__cause__.__cause__ is error


def check_samples_that_cannot_travel(rank, world_size, folder):
    cyclic = []
    cyclic.append(cyclic)
    for value, words in [
        ({1}, "is a set"),
        (Path("a"), "is a pathlib"),
        (torch.eye(2).to_sparse(), "is a sparse"),
        (torch.ones(2, device="meta"), "is a tensor without data"),
        (np.ma.array([1]), "is a numpy.ma"),
        (np.zeros(1, [("a", object)]), "is an array of"),
        (cyclic, "is nested more than 64 deep"),
    ]:
        dataset = Faulty(mock.Mock(return_value=(1, {"a": value}))) if rank == 0 else SAMPLES
        message = rf"on rank 0: dataset\[21\]\[1\]\['a'\]\S* {words}"
        assert_fails_cleanly(folder, TypeError, message, dataset)


def check_a_full_disk(rank, world_size, folder):
    earlier = pass_on(SAMPLES, store=folder / "earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The last of these fills the disk only with its tables, once all samples have arrived.
    for dataset in (earlier, tfs.ArrayDataset(np.ones((30, 2000))), [0] * 2000):
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        error = assert_fails_cleanly(folder, OSError, r"on rank 1: .*\.bin", dataset)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert error.errno == errno.EFBIG
    assert list(earlier) == list(tfs.open_store(folder / "earlier", SAMPLES)) == SAMPLES


def check_a_failure_at_the_last_step(rank, world_size, folder):
    for function in ("os.fsync", "os.replace"):
        with ExitStack() as stack:
            if rank == 2:
                stack.enter_context(mock.patch(function, side_effect=OSError(errno.EIO, "broken")))
            assert_fails_cleanly(folder, OSError, "on rank 2: broken")
    assert list(pass_on(SAMPLES, store=folder)) == SAMPLES


def check_damage_on_the_way(rank, world_size, folder):
    deliver = dist.all_to_all_single

    def deliver_badly(output, *arguments, **options):
        deliver(output, *arguments, **options).wait()
        if rank == 1 and output.dtype == torch.uint8 and len(output) > 2000:
            output[1500] ^= 4
        return mock.Mock()

    with mock.patch.object(dist, "all_to_all_single", deliver_badly):
        for dataset in (SAMPLES, tfs.ArrayDataset(np.ones((30, 2000)))):
            for options in ({}, {"store": None, "chunk_bytes": 2**20}):
                message = "on rank 1: a chunk from rank 0 was damaged"
                assert_fails_cleanly(folder, RuntimeError, message, dataset, **options)


def check_a_stream_that_falls_short(rank, world_size, folder):
    with ExitStack() as stack:
        if rank == 1:
            stack.enter_context(mock.patch("torchfedshard.silo._storage.sinks.EncodedSink.write"))
        assert_fails_cleanly(folder, RuntimeError, "on rank 1: the data from rank 0 has the wrong")


def check_an_existing_store(rank, world_size, folder):
    pass_on(SAMPLES, store=folder if rank == 2 else None)
    assert_fails_cleanly(folder, ValueError, "on rank 2: store=.* already holds an exchange")


def check_one_folder_for_two_ranks(rank, world_size, folder):
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        pass_on(SAMPLES, store=folder.with_name(str(min(rank, 1))))
    assert "also the store of another rank" in "".join(from_all_ranks(str(caught.value)))
    assert not list(folder.parent.glob("*/*"))


def check_a_rank_that_never_calls(rank, world_size, folder):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=1))
    if rank != 1:
        with pytest.raises(RuntimeError, match="lost contact"):
            tfs.exchange_samples(SAMPLES, CLUSTERS, group=group)
    dist.barrier()


def check_a_rank_killed_in_mid_transfer(rank, world_size, folder):
    """It ends the job, so it comes last."""
    earlier = pass_on(SAMPLES, store=folder / "earlier")
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=5))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun would end the survivors first.
    dataset = Faulty(lambda: os.kill(os.getpid(), signal.SIGKILL)) if rank == 1 else earlier
    assert_fails_cleanly(folder, RuntimeError, "lost contact with .*rank 1", dataset, group=group)
    assert list(earlier) == SAMPLES
