"""The result in loaders and their workers; memory in flight; progress."""

import contextlib
import io
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from silo_job import Wrapper, pass_on
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import torchfedshard as tfs

MEGABYTE = 2**20


def numbered(rank, kind):
    ids = torch.arange(10 + 4 * rank) + 100 * rank
    columns = ids[:, None].repeat(1, 3).float(), ids
    return tfs.ArrayDataset(columns) if kind == "rows" else TensorDataset(*columns)


def half_exchanged(dataset, **options):
    return tfs.exchange_samples(dataset, [0] * len(dataset), transition=[[0.5, 0.5]], **options)


def ids_of(result):
    return (result.origin @ [100, 1]).tolist()


def ids_read(loader):
    batches = list(loader)
    assert all(values.equal(ids[:, None].repeat(1, 3).float()) for values, ids in batches)
    return [index for _, ids in batches for index in ids.tolist()]


def check_workers(rank, world_size, folder):
    results = [
        half_exchanged(numbered(rank, kind), store=store)
        for kind in ("rows", "encoded")
        for store in (None, folder / kind)
    ]
    for result in results:
        loader = DataLoader(result, 5, num_workers=2, multiprocessing_context="fork")
        assert ids_read(loader) == ids_of(result)
    if rank == 0:  # Spawning is slow, so one worker reads them all.
        loader = DataLoader(
            ConcatDataset(results), 5, num_workers=1, multiprocessing_context="spawn"
        )
        assert ids_read(loader) == ids_of(results[0]) * 4
        assert ids_read(DataLoader(results[0], 5)) == ids_of(results[0])


def check_make_loader(rank, world_size, folder):
    for kind in ("rows", "encoded"):
        dataset = numbered(rank, kind)
        result = tfs.exchange_samples(dataset, [0] * len(dataset), transition=[[0.5 * rank, 0]])
        assert result.sizes.tolist() == [17, 7]
        sampler = tfs.DistributedShardSampler(result, local_sizes=result.sizes)
        ids = ids_read(tfs.make_loader(result, 4, sampler=sampler, drop_last=False))
        assert (len(ids), set(ids)) == (17, set(ids_of(result)))
        assert ids_read(tfs.make_loader(result, 4, train=False)) == ids_of(result)


def check_rows_are_read_as_one_batch(rank, world_size, folder):
    result = half_exchanged(numbered(rank, "rows"))
    with mock.patch("torchfedshard.loading._collate.collated_as", side_effect=AssertionError):
        assert ids_read(tfs.make_loader(result, 4, train=False)) == ids_of(result)


def check_a_source_that_runs_the_users_code_is_seeded(rank, world_size, folder):
    def noisy(index):
        draws.append(torch.rand(()).item() if is_noisy else None)

    draws, is_noisy = [], False
    source = Wrapper(numbered(rank, "rows"), noisy)
    with contextlib.closing(tfs.ReshuffledDataset(source, 0)) as reshuffled:
        for dataset in (half_exchanged(source), reshuffled):
            is_noisy, runs = True, []
            for _ in range(2):
                draws.clear()
                list(tfs.ShardLoader(dataset, 4, seed=1))
                runs.append(list(draws))
            assert runs[0] == runs[1] != []


def check_persistent_workers(rank, world_size, folder):
    def loader_of(dataset):
        options = {"persistent_workers": True, "multiprocessing_context": "fork"}
        return DataLoader(dataset, 4, num_workers=1, **options)

    before = half_exchanged(numbered(rank, "encoded"), store=folder / "first")
    old_loader = loader_of(before)
    assert ids_read(old_loader) == ids_of(before)
    after = pass_on(before, store=folder / "second")
    assert ids_read(loader_of(after)) == ids_of(after) != ids_of(before)
    assert ids_read(old_loader) == ids_of(before)
    with pytest.raises(ValueError, match="dataset attribute should not be set"):
        old_loader.dataset = after


class Generated:
    def __len__(self):
        return 512

    def __getitem__(self, index):
        return np.full(MEGABYTE // 4, index % 256, np.uint8)


def peak_rise(work):
    def status(field):
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    result = work()
    return result, status("VmHWM") - before


def check_memory_in_flight(rank, world_size, folder):
    if sys.platform != "linux":
        return
    huge = torch.arange(12 * MEGABYTE, dtype=torch.int32).reshape(2, 2048, -1)
    cases = {
        "many samples": Generated(),
        "one sample": [huge],
        "one strided sample": [huge.transpose(1, 2)],
        "one image": [Image.fromarray(huge.reshape(4096, -1).numpy())],
        "many rows": tfs.ArrayDataset(huge.reshape(4096, -1)),
        "one row": tfs.ArrayDataset(huge[None]),
    }
    for name, dataset in cases.items():
        options = {"chunk_bytes": MEGABYTE, "store": folder / name}
        result, rise = peak_rise(lambda: pass_on(dataset, **options))  # noqa: B023
        assert rise < 12 * MEGABYTE, (name, rise)
        assert np.array_equal(result[-1], dataset[len(dataset) - 1])
        for path in (folder / name).rglob("*.bin"):
            path.unlink()
    result, rise = peak_rise(lambda: pass_on(cases["many rows"], chunk_bytes=MEGABYTE))
    assert rise < huge.nbytes + 12 * MEGABYTE


def check_progress(rank, world_size, folder):
    def shown(**options):
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            pass_on([bytes(1000)] * 20, chunk_bytes=4096, **options)
        return stderr.getvalue()

    with mock.patch("torchfedshard.silo._transport.progress.QUIET_SECONDS", 1000):
        assert shown() == ""
    with mock.patch("torchfedshard.silo._transport.progress.QUIET_SECONDS", 0):
        assert shown(progress=False) == ""
        assert ("40/40 [" in shown()) == (rank == 0)
