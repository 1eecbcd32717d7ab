"""AuditedDataset: the same samples, and true counts in any worker and over ranks."""

import copy
import gc
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Subset

import torchfedshard as tfs
from torchfedshard import AuditedDataset, AuditReport

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SIZE = 20
ALL_ONCE = AuditReport(SIZE, 0, 0, 0)


class Batched:
    """Reads only whole batches, and collates them itself."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        raise AssertionError("a single sample was read")

    def __getitems__(self, indices):
        return {"x": list(indices)}


def stock_loader(dataset, batch_size, **options):
    return DataLoader(dataset, batch_size, drop_last=True, **options)


@pytest.mark.parametrize("seed", range(5))
def test_the_report_agrees_with_a_count_by_hand(seed):
    random = np.random.default_rng(seed)
    reads, expected = random.integers(SIZE, size=30), random.integers(SIZE, size=12)
    audited = AuditedDataset(range(SIZE))
    assert torch.cat(list(DataLoader(audited, 7, sampler=reads))).tolist() == reads.tolist()
    counts = np.bincount(reads, minlength=SIZE)
    foreign = sum(index not in expected for index in reads)
    truth = AuditReport(sum(counts == 1), sum(counts == 0), sum(counts > 1), foreign)
    for form in (np.asarray, list, set, torch.tensor):
        assert audited.report(form(expected.tolist())) == truth
    assert audited.report().foreign == 0
    assert audited.report([]).foreign == len(reads)


@pytest.mark.parametrize("loader", [stock_loader, tfs.make_loader, tfs.ShardLoader])
@pytest.mark.parametrize("data", [range(SIZE), tfs.ArrayDataset(np.arange(SIZE))], ids=type)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
def test_each_loader_gives_the_same_batches_and_counts_them(loader, data, options):
    audited = AuditedDataset(data)
    batches = loader(audited, 5, shuffle=False, **options)
    assert torch.stack(list(batches)).tolist() == np.arange(SIZE).reshape(-1, 5).tolist()
    assert audited.report() == ALL_ONCE
    list(batches)
    assert audited.report() == AuditReport(0, 0, SIZE, 0)
    audited.reset()
    list(batches)
    assert audited.report() == ALL_ONCE


def test_no_read_is_lost_when_workers_or_threads_read_one_sample_at_once():
    audited = AuditedDataset(range(2))
    batches = [[0] * 20_000] * 40
    list(tfs.ShardLoader(audited, batch_sampler=batches, num_workers=4, collate_fn=len))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda batch: [audited[index] for index in batch[:500]], batches))
    assert audited.report([1]).foreign == 40 * 20_000 + 40 * 500


def test_a_dataset_that_reads_batches_still_does():
    audited = AuditedDataset(Batched())
    assert list(tfs.make_loader(audited, SIZE, train=False, collate_fn=dict)) == [
        {"x": list(range(SIZE))}
    ]
    assert audited.report() == ALL_ONCE

    sizes = []
    arrays = tfs.ArrayDataset(np.arange(SIZE), batch_transform=lambda x: sizes.append(len(x)) or x)
    sizes.clear()  # The constructor may have tried the transform.
    list(tfs.make_loader(AuditedDataset(arrays), 10))
    assert sizes == [10, 10]


@pytest.mark.parametrize(
    ("index", "read"),
    [
        (-1, [SIZE - 1]),
        (np.uint8(3), [3]),
        (torch.tensor(3), [3]),
        (slice(2, 9, 3), [2, 5, 8]),
        ([4, -2], [4, SIZE - 2]),
        (torch.arange(SIZE) < 2, [0, 1]),
        ((5, 1), [5]),
        ((slice(2), 1), [0, 1]),
        ([], []),
    ],
    ids=repr,
)
def test_any_index_counts_the_samples_that_it_picks(index, read):
    data = torch.arange(2 * SIZE).reshape(SIZE, 2)
    audited = AuditedDataset(data)
    assert torch.equal(audited[index], data[index])
    assert audited.report(read) == AuditReport(len(read), SIZE - len(read), 0, 0)


def test_what_reads_no_sample_is_not_counted():
    audited = AuditedDataset({0: "a", 1: "b", "column": "ab"})
    assert audited["column"] == "ab"
    with pytest.raises(KeyError):
        audited[2]
    assert audited.report().never == 3

    padded = AuditedDataset(tfs.PaddedDataset(["a"]))
    assert padded[1] == ("a", False)
    assert padded.report().never == 1
    assert AuditedDataset([]).report() == AuditReport(0, 0, 0, 0)


@pytest.mark.parametrize("loader", [stock_loader, tfs.ShardLoader])
def test_wrappers_and_subclasses_count_each_read_once(loader):
    class Doubled(AuditedDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    audited = Doubled(tfs.ArrayDataset(np.arange(SIZE)))
    assert next(iter(loader(audited, SIZE))).sum() == SIZE * (SIZE - 1)
    assert audited.report() == ALL_ONCE

    audited = AuditedDataset(audited.dataset)
    list(loader(Subset(audited, range(8)), 4))
    list(loader(ConcatDataset([Subset(audited, range(8, 16))]), 4))
    list(DataLoader(audited, None, sampler=BatchSampler(range(16, SIZE), 4, False)))
    assert audited.report() == ALL_ONCE


def test_a_copy_shares_the_count_and_a_stored_pickle_starts_its_own():
    audited = AuditedDataset(range(SIZE))
    stored = pickle.loads(pickle.dumps(audited))
    assert (copy.copy(audited)[0], copy.deepcopy(audited)[1], stored[2]) == (0, 1, 2)
    assert audited.report([0, 1]) == AuditReport(2, SIZE - 2, 0, 0)
    assert stored.report([2]) == AuditReport(1, SIZE - 1, 0, 0)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="map-style"):
        AuditedDataset(iter([]))
    audited = AuditedDataset([1, 2])
    for expected in ([2], [-1]):
        with pytest.raises(ValueError, match=f"expected has the index {expected[0]}"):
            audited.report(expected)
    for expected in ([True, False], 1, "01", [[0], [0, 1]]):
        with pytest.raises(TypeError, match="expected must be this rank's indices"):
            audited.report(expected)
    with pytest.raises(TypeError, match="shared must be True or False"):
        audited.report(shared="no")
    audited.dataset.append(3)
    with pytest.raises(ValueError, match="had 2 samples"):
        audited.report()


def test_nothing_is_left_behind(tmp_path, monkeypatch):
    def use():
        audited = AuditedDataset(range(SIZE))
        assert list(audited) == list(range(SIZE))
        return audited

    def die():
        _audited = use()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    num_open = len(os.listdir("/dev/fd"))
    use()
    assert len(os.listdir("/dev/fd")) == num_open

    process = multiprocessing.get_context("fork").Process(target=die)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, torchrun):
    folder = tmp_path_factory.mktemp("audited")
    job = Path(__file__).parent / "jobs" / "audited_ranks.py"
    subprocess.run([sys.executable, job, folder], env=os.environ | torchrun.env, check=True)
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("dataset", ["built", "inherited"])
def test_ranks_add_up_their_reads(two_ranks, dataset, rank):
    found = two_ranks[str(rank)][dataset]
    assert found["own"] == [21, 0, 0, 0]
    assert found["alone"] == [10 + rank, 11 - rank, 0, 0]
    assert found["tail"] == [20, 0, 1, 0]
    assert found["first client"] == [0, 11, 10, 10]
    assert found["bad on one rank"].startswith("on rank 1: ")
    assert ("expected has the index 21" in found["bad on one rank"]) == (rank == 1)


def test_spawned_workers_count_and_see_a_reset(two_ranks):
    assert two_ranks["0"]["spawned worker"] == [[21, 0, 0, 0]] * 2


def test_a_process_sees_what_the_ranks_that_it_started_read(two_ranks):
    assert two_ranks["parent"] == [21, 0, 0, 0]


@pytest.mark.parametrize("rank", "01")
def test_datasets_that_are_a_ranks_own_are_counted_apart(two_ranks, rank):
    refused, counted, mixed = two_ranks[rank]["local"]
    assert "length is 3 on rank 0 but 4 on rank 1" in refused
    assert counted == [2, 3, 2, 0]
    assert "shared is False on rank 0 but True on rank 1" in mixed
    assert two_ranks[rank]["silo"] == [16, 0, 0, 0]
    assert two_ranks[rank]["one sample"] == [0, 0, 1, 0]
