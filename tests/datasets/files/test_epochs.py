"""Whole epochs over files: what each rank reads, what that fetches, and resuming."""

import gc
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchfedshard as tfs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def ids_of(batches):
    return [int(id) for batch in batches for id in batch["id"]]


def on_rank(data, rank, num_ranks, batch_size=16, num_workers=0, **options):
    sampler = tfs.DistributedShardSampler(data, num_ranks, rank, **options)
    return tfs.ShardLoader(data, batch_size, sampler=sampler, num_workers=num_workers)


@pytest.fixture
def remote(folder, write, web):
    """40 blocks of 200 rows. Only what an epoch requests is on the server's record."""
    write(folder / "a.parquet", range(8_000), group=200, width=2)
    data = tfs.FileDataset(web.urls())
    web.requests.clear()
    return data


def test_unequal_files_are_split_by_rows(folder, write):
    for start, stop in [(0, 1), (1, 301), (301, 304)]:
        write(folder / f"{start:03}.jsonl", range(start, stop))
    shares = [ids_of(on_rank(tfs.FileDataset(folder), rank, 8)) for rank in range(8)]
    assert [len(share) for share in shares] == [38] * 8
    assert sorted(np.concatenate(shares)) == list(range(304))


def test_one_file_is_evaluated_once_on_8_ranks_of_4_workers(folder, write):
    data = tfs.FileDataset(write(folder / "a.tar.gz", range(101)))
    loaders = [on_rank(data, rank, 8, 2, 4, shuffle=False, tail="uneven") for rank in range(8)]
    assert sorted(id for loader in loaders for id in ids_of(loader)) == list(range(101))


def test_files_sorted_by_class_mix_in_every_batch(folder, write):
    for number in range(16):
        write(folder / f"{number:02}.tar", range(64 * number, 64 * number + 64), width=1)
    loader = tfs.ShardLoader(tfs.FileDataset(folder), 64, seed=0)
    assert min(len({int(id) // 64 for id in batch["id"]}) for batch in loader) >= 7
    full = on_rank(loader.dataset, 0, 1, 64, blocks=1)
    assert min(len({int(id) // 64 for id in batch["id"]}) for batch in full) >= 12


def test_a_stop_at_every_step_twice_in_a_row(folder, write):
    data = tfs.FileDataset(write(folder / "a.parquet", range(60), group=3, width=1))
    expected = ids_of(on_rank(data, 0, 1, 8))
    for first in range(9):
        for second in range(9 - first):
            seen, state = [], None
            for steps in (first, second, 8 - first - second):
                loader = on_rank(data, 0, 1, 8, num_workers=2 * (first == second == steps == 3))
                if state is not None:
                    loader.load_state_dict(state)
                seen += ids_of(islice(loader, steps))
                state = loader.state_dict()
            assert seen == expected, (first, second)


def test_a_resume_opens_no_finished_block_on_any_number_of_ranks(remote, web):
    loaders = [on_rank(remote, rank, 2, 100) for rank in range(2)]
    seen = [id for loader in loaders for id in ids_of(islice(loader, 33))]
    state = loaders[0].state_dict()
    assert len(str(state)) < 1_000
    for num_ranks in (1, 4):
        fresh, rest = tfs.FileDataset(web.urls()), []
        time.sleep(0.1)  # For what the passes that were left had asked for.
        web.requests.clear()
        for rank in range(num_ranks):
            (loader := on_rank(fresh, rank, num_ranks, 100)).load_state_dict(state)
            rest += ids_of(loader)
        assert sorted(seen + rest) == list(range(8_000))
        assert len(set(web.requests)) == len({id // 200 for id in rest}) == 8


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "tar"])
def test_a_state_names_the_files(folder, write, ending):
    write(folder / f"a.{ending}", range(10, 30))
    loader = tfs.ShardLoader(tfs.FileDataset(folder), 4)
    seen = ids_of(islice(loader, 2))
    moved = shutil.copytree(folder, folder.with_name("moved"), copy_function=shutil.copy)
    (resumed := tfs.ShardLoader(tfs.FileDataset(moved), 4)).load_state_dict(loader.state_dict())
    assert sorted(seen + ids_of(resumed)) == list(range(10, 30))

    write(moved / f"a.{ending}", [10, *range(29, 10, -1)])
    os.utime(moved / f"a.{ending}", (1, 1))
    with pytest.raises(ValueError, match="files"):
        tfs.ShardLoader(tfs.FileDataset(moved), 4).load_state_dict(loader.state_dict())


LOADERS = {
    "alone": lambda data: tfs.ShardLoader(data, 64, seed=0),
    "workers": lambda data: tfs.ShardLoader(data, 64, seed=0, num_workers=4),
    "in order": lambda data: tfs.ShardLoader(data, 64, train=False, num_workers=2),
    "wide window": lambda data: on_rank(data, 0, 1, 64, 2, block_window=20),
    "stock": lambda data: DataLoader(
        data, 64, sampler=tfs.DistributedShardSampler(data), num_workers=4
    ),
    "stock, full shuffle": lambda data: DataLoader(data, 64, shuffle=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_fetches_each_block_once(remote, web, name):
    assert sorted(ids_of(LOADERS[name](remote))) == list(range(8_000))
    assert Counter(Counter(web.requests).values()) == {1: 40}


def test_only_the_wanted_columns_are_fetched(remote, folder, web):
    footer = pq.read_metadata(folder / "a.parquet")
    wanted = sum(footer.row_group(group).column(0).total_compressed_size for group in range(40))
    for read in (
        lambda: list(tfs.ShardLoader(tfs.FileDataset(web.urls(), columns="id"), 64, seed=0)),
        lambda: list(tfs.ShardLoader(remote, 64, seed=0, columns="id", num_workers=2)),
        lambda: tfs.labels_of(remote, "id"),
    ):
        web.requests.clear()
        read()
        assert wanted <= sum(stop - start for _, start, stop in web.requests) <= 1.1 * wanted


class Doubled(tfs.FileDataset):
    def __getitem__(self, index):
        return {"id": 2 * super().__getitem__(index)["id"]}


def test_a_subclass_reads_its_own_way_in_the_same_order(remote, web):
    expected = [2 * id for id in ids_of(tfs.ShardLoader(remote, 64, seed=0))]
    assert ids_of(tfs.ShardLoader(Doubled(web.urls()), 64, seed=0)) == expected


WRAPPERS = {
    "none": lambda data: data,
    "Subset": lambda data: Subset(data, range(7_999, 0, -2)),
    "ConcatDataset": lambda data: ConcatDataset([[data[0]], data]),
    "ours": lambda data: tfs.AuditedDataset(tfs.PaddedDataset(tfs.TransformedDataset(data, dict))),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_next_window_is_fetched_while_this_one_is_read(remote, web, name):
    batches = iter(tfs.ShardLoader(WRAPPERS[name](remote), 64, seed=0))
    next(batches)
    deadline = time.monotonic() + 20
    while len(web.requests) < 15 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert 15 <= len(web.requests) <= 25
    list(batches)
    assert len(web.requests) <= 41


def test_a_part_that_is_in_every_window_does_not_deepen_the_prefetch(remote, web, write, tmp_path):
    mixture = ConcatDataset(
        [remote, tfs.FileDataset(write(tmp_path / "b.parquet", range(50), width=2))]
    )
    batches = iter(on_rank(mixture, 0, 1, 64, proportions=[4, 1], epoch_size=10_000))
    assert len(list(islice(batches, 10))) == 10
    time.sleep(0.3)
    assert len(web.requests) <= 25


def test_a_foreign_sampler_is_not_asked_ahead(remote):
    asked = []
    order = (asked.append(row) or row for row in range(8_000))
    next(iter(tfs.make_loader(remote, 4, sampler=order)))
    assert asked == [0, 1, 2, 3]


def test_a_partition_and_a_mixture_go_by_block(remote, web):
    shards = tfs.partition.dirichlet(tfs.labels_of(remote, "id") % 7, 2, alpha=1)
    web.requests.clear()
    loader = on_rank(remote, 1, 2, 64, partition=shards, tail="uneven")
    assert sorted(ids_of(loader)) == sorted(shards[1])
    assert len(web.requests) == 40

    web.requests.clear()
    mixture = ConcatDataset([tfs.FileDataset(web.urls()) for _ in range(2)])
    assert len(ids_of(on_rank(mixture, 0, 1, 64, proportions=[3, 1], epoch_size=6_000))) == 6_000
    assert len(web.requests) <= 80


@pytest.fixture
def temporary(monkeypatch):
    """Where this test's datasets share their blocks."""
    monkeypatch.setattr("torchfedshard._formats.files.spool._roots", {})
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(prefix=""))
    yield Path(tempfile.gettempdir())
    shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_memory_is_flat_over_100_files(folder, write, temporary, num_workers):
    write(folder / "0.parquet", range(512), group=512, width=16)
    for number in range(1, 100):
        shutil.copy(folder / "0.parquet", folder / f"{number}.parquet")
    gc.collect()
    before, blocks = pa.total_allocated_bytes(), []
    for _ in tfs.ShardLoader(tfs.FileDataset(folder), 256, seed=0, num_workers=num_workers):
        in_memory = (pa.total_allocated_bytes() - before) / (512 * 18 * 8)
        blocks.append(in_memory + len(list(temporary.rglob("*.arrow"))))
    assert 8 <= max(blocks) <= 50
    gc.collect()
    assert not list(temporary.rglob("*.arrow"))
    assert len(list(folder.iterdir())) == 100


def test_shared_blocks_may_be_removed_at_any_time(folder, write, temporary):
    data = tfs.FileDataset(write(folder / "a.parquet", range(4_000), group=100, width=1))
    seen, removed = [], 0
    for batch in tfs.ShardLoader(data, 100, seed=0, num_workers=2):
        seen += ids_of([batch])
        for path in temporary.rglob("*.arrow"):
            path.unlink(missing_ok=True)
            removed += 1
    assert sorted(seen) == list(range(4_000))
    assert removed >= 20


def test_workers_go_on_where_blocks_cannot_be_shared(folder, write, temporary):
    data = tfs.FileDataset(write(folder / "a.parquet", range(200)))
    shutil.rmtree(next(temporary.glob("*.tmp")))
    with pytest.warns(UserWarning, match="each worker reads every block.* TMPDIR"):
        assert sorted(ids_of(tfs.ShardLoader(data, 50, num_workers=2))) == list(range(200))


def test_the_blocks_of_a_killed_job_are_removed_by_the_next(folder, write, temporary):
    write(folder / "a.parquet", range(10))

    def killed_job():
        batches = iter(tfs.ShardLoader(tfs.FileDataset(folder), 5, num_workers=1))
        list(batches)
        os.kill(os.getpid(), signal.SIGKILL)

    (job := multiprocessing.get_context("fork").Process(target=killed_job)).start()
    job.join()
    (temporary / "theirs.arrow").touch()
    assert len(list(temporary.rglob("*.arrow"))) == 2
    tfs.FileDataset(folder)
    assert list(temporary.rglob("*.arrow")) == [temporary / "theirs.arrow"]


def test_a_full_shuffle_of_more_than_fits_is_right_and_warns(folder, write, monkeypatch):
    monkeypatch.setattr("torchfedshard._formats.files.cache._MAX_BYTES", 0)
    data = tfs.FileDataset(write(folder / "a.parquet", range(20_000), group=400, width=1))
    rows = np.random.default_rng(0).permutation(20_000)[:500].tolist()
    with pytest.warns(UserWarning, match="uses under 1% .* random_split, sort its indices"):
        assert [data[row]["id"] for row in rows] == rows
