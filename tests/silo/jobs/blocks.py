"""A silo's dataset over files loads each of their blocks about once, to send and to train."""

from contextlib import closing, contextmanager, nullcontext
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from silo_job import from_all_ranks
from torch.utils.data import DataLoader

import torchfedshard as tfs
from torchfedshard._formats.files import parquet

NUM_BLOCKS, BLOCK_ROWS = 100, 120
SIZE = NUM_BLOCKS * BLOCK_ROWS


def files_of(rank, folder):
    folder.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": np.arange(SIZE) + rank * SIZE})
    pq.write_table(table, folder / "rows.parquet", row_group_size=BLOCK_ROWS)
    dataset = tfs.FileDataset(folder / "rows.parquet", cache_dir=folder / "cache")
    assert len(dataset.blocks) == NUM_BLOCKS
    return dataset


@contextmanager
def loads_each_block_about_once():
    with mock.patch.object(parquet, "read_row_group", side_effect=parquet.read_row_group) as load:
        yield
    assert NUM_BLOCKS / 2 < load.call_count < 1.5 * NUM_BLOCKS


def assert_epoch_is_read_by_block(dataset, epoch):
    sampler = tfs.DistributedShardSampler(dataset)
    sampler.set_epoch(epoch)
    for make in (DataLoader, tfs.ShardLoader):
        with loads_each_block_about_once():
            ids = [
                int(each) for batch in make(dataset, 64, sampler=sampler) for each in batch["id"]
            ]
        assert ids != sorted(ids)
        assert sorted(ids) == sorted((dataset.origin @ [SIZE, 1]).tolist())
    return ids


def check_an_exchange(rank, world_size, folder):
    transition = np.eye(2)[[1 - rank] * 10] / 4
    with loads_each_block_about_once():
        result = tfs.exchange_samples(
            files_of(rank, folder), np.arange(SIZE) % 10, transition=transition, seed=0
        )
    assert [sample["id"] for sample in result] == (result.origin @ [SIZE, 1]).tolist()
    ids = assert_epoch_is_read_by_block(result, 0)
    assert sorted(np.concatenate(from_all_ranks(ids))) == list(range(2 * SIZE))


def check_a_reshuffle(rank, world_size, folder):
    with closing(tfs.ReshuffledDataset(files_of(rank, folder), 0.5)) as data:
        for epoch in (1, 2):
            with loads_each_block_about_once() if epoch > 1 else nullcontext():
                data.set_epoch(epoch)
            assert_epoch_is_read_by_block(data, epoch)
