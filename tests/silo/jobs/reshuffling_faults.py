"""What goes wrong round a ReshuffledDataset, short of a dead rank. For two ranks."""

import copy
import errno
import gc
import os
import pickle
import resource
import signal
import threading
import time
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from reshuffling import arrays, assert_holds, blocks
from silo_job import Wrapper, own_part, raises_on
from torch.utils.data import DataLoader

import torchfedshard as tfs


def check_bad_arguments_reach_every_rank(rank, ranks, folder):
    folder.mkdir(parents=True)
    (folder / "file").touch()
    for error, message, options in [
        (ValueError, "fraction must be at most 1", {"fraction": 2 * rank}),
        (ValueError, "seed is 0 on rank 0 but 1", {"seed": rank}),
        (ValueError, "silo is None on rank 0", {"silo": 0 if rank else None}),
        (ValueError, "different lengths", {"silo": 0, "dataset": range(8 + rank)}),
        (ValueError, "different masks", {"silo": 0, "private": np.arange(8) == rank}),
        (ValueError, "private has 2 entries", {"private": [True] * (2 if rank else 8)}),
        (ValueError, "is a file", {"store": folder / "file" if rank else folder}),
        (TypeError, "map-style", {"dataset": iter([1]) if rank else [1]}),
    ]:
        with pytest.raises(
            error, match=f"{message}|on rank 1: .* see that rank's log" if rank == 0 else message
        ):
            tfs.ReshuffledDataset(**{"dataset": range(8), "fraction": 0.5} | options)
    assert list(folder.iterdir()) == [folder / "file"]
    data = tfs.ReshuffledDataset(range(8), 0.5)
    with pytest.raises(ValueError, match="epoch 3 on rank 0, but moves to epoch 4 on rank 1"):
        data.set_epoch(3 + rank)


def check_a_sample_that_fails_stops_only_the_epoch_that_needs_it(rank, ranks, folder):
    is_broken = True

    def read(index):
        if is_broken and rank == 1:
            raise KeyError("no such scan")

    whole, first = range(40), blocks([20, 20])
    data = tfs.ReshuffledDataset(Wrapper(first[rank].tolist(), read), 0.5)
    data.set_epoch(0)
    for epoch in (1, 5):
        with raises_on(1, RuntimeError, r"dataset\[\d+\] raised .*no such scan"):
            data.set_epoch(epoch)
    is_broken = False
    assert_holds(data, whole, first[rank])
    data.set_epoch(1)
    assert_holds(data, whole, tfs.Reshuffle(first, 0.5)(1)[rank])


def check_a_full_disk_reaches_every_rank(rank, ranks, folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for own in (arrays(40, 1000), Wrapper(arrays(40, 1000))):
        data = tfs.ReshuffledDataset(own, 1, store=folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]) if rank == 1 else limits)
        data.set_epoch(0)
        with raises_on(1, OSError, r"File too large.*torchfedshard-") as caught:
            data.set_epoch(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (caught.value.errno, data.epoch) == (errno.EFBIG, 0)
        data.set_epoch(1)
        assert [int(number) for _, number in data] == data.origin[:, 1].tolist()


def check_what_cannot_follow_the_epoch_is_refused(rank, ranks, folder):
    data = tfs.ReshuffledDataset(arrays(20), 0.5)
    for duplicate in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        with pytest.raises(ValueError, match="cannot follow the original"):
            duplicate[0]
    for loader in (
        tfs.ShardLoader(data, 2),
        DataLoader(data, 2, sampler=tfs.DistributedShardSampler(data)),
    ):
        batches = iter(loader)
        next(batches)
        data.set_epoch(1)
        with pytest.raises(
            RuntimeError, match="reads epoch 0, but its dataset has moved to epoch 1"
        ):
            next(batches)
    loader = tfs.ShardLoader(data, 2)
    list(islice(loader, 3))
    other = tfs.ShardLoader(tfs.ReshuffledDataset(arrays(20), 0.5, seed=1), 2)
    with pytest.raises(ValueError, match="exchange was"):
        other.load_state_dict(loader.state_dict())
    data.close()
    data.close()
    for use in (lambda: data[0], lambda: data.set_epoch(1)):
        with pytest.raises(ValueError, match="is closed"):
            use()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def check_memory_files_and_the_store_level_off(rank, ranks, folder):
    # A few large samples leave large gaps, which only compacting closes.
    lengths = np.where(np.arange(200) % 50 == 0, 400_000, 500 + np.arange(200) * 37 % 900)
    ragged = [bytes([index]) * length for index, length in enumerate(lengths.tolist())]
    first = blocks([100, 100])
    for whole, sizes, slack in (
        (arrays(200, 5000), np.full(200, 20_008), 1),
        (ragged, lengths + 64, 2),
    ):
        data = tfs.ReshuffledDataset(own_part(whole, first[rank]), 0.2, store=folder)
        listed, needed, usage = tfs.Reshuffle(first, 0.2), 0, []
        for epoch in range(50):
            data.set_epoch(epoch)
            assert_holds(data, whole, listed(epoch)[rank])
            held = np.union1d(listed(epoch)[rank], listed(epoch + 1)[rank])
            needed = max(needed, sizes[np.setdiff1d(held, first[rank])].sum())
            assert (
                sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                <= slack * needed
            )
            usage.append((resident_bytes(), len(os.listdir("/proc/self/fd"))))
        (memory, files), (later_memory, later_files) = (
            np.max(usage[15:25], 0),
            np.max(usage[40:], 0),
        )
        assert later_memory - memory < 16e6
        assert later_files <= files + 2  # The background thread may have a file open.
        data.close()
        assert list(folder.iterdir()) == []


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def assert_a_worker_that_collects_garbage_ends():
    options = {"worker_init_fn": lambda _: gc.collect(), "multiprocessing_context": "fork"}
    assert list(DataLoader([7], None, num_workers=1, timeout=20, **options)) == [7]


def check_close_ends_the_threads_and_later_workers_start(rank, ranks, folder):
    own, before = Wrapper(arrays(8)), thread_ids()
    gc.disable()
    data = tfs.ReshuffledDataset(own, 0.5)
    started = thread_ids() - before
    assert started
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader = tfs.ShardLoader(data, 4, num_workers=1, **options)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert len(list(loader)) == 2
    data.close()
    time.sleep(0.2)  # The system lists a thread for a moment after it is joined.
    assert not started & thread_ids()
    del loader, data
    assert_a_worker_that_collects_garbage_ends()
    gc.enable()


def check_a_dataset_that_is_dropped_in_a_cycle_is_harmless_to_workers(rank, ranks, folder):
    gc.disable()
    cycle = [tfs.ReshuffledDataset(arrays(8), 0.5, store=folder)]
    cycle[0].set_epoch(1)
    cycle.append(cycle)
    del cycle
    assert_a_worker_that_collects_garbage_ends()
    assert len(list(folder.glob("*.tmp"))) == 1
    gc.enable()
    gc.collect()
    assert list(folder.iterdir()) == []


def check_a_wrong_interface_is_named(rank, ranks, folder):
    wrong = mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "missing0"} if rank else {})
    with (
        wrong,
        pytest.raises(RuntimeError, match="set GLOO_SOCKET_IFNAME to the network interface"),
    ):
        tfs.ReshuffledDataset(range(8), 0.5, store=folder, timeout=1)
    assert list(folder.iterdir()) == []


def check_a_dataset_that_is_dropped_frees_all(rank, ranks, folder):
    gc.collect()
    dist.barrier()
    files = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        tfs.ReshuffledDataset(arrays(20), 0.5, store=folder).set_epoch(0)
    gc.collect()
    assert list(folder.iterdir()) == []
    assert len(os.listdir("/proc/self/fd")) <= files
    assert "reshuffle" not in [thread.name for thread in threading.enumerate()]
