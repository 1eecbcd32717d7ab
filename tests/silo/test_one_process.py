"""Without a process group, nothing moves, and all else works."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchfedshard as tfs
from torchfedshard.silo import ExchangedDataset

WORDS = ["ant", "bee", "cat", "dog"]


def test_the_result_is_the_dataset_with_its_pool():
    result = tfs.exchange_samples(WORDS, ["y", "x", "y", "x"], transition=[[1], [0.5]], uplink=[2])
    assert (list(result), result[-1], result[np.int64(1)]) == (WORDS, "dog", "bee")
    assert (result.pool.tolist(), result.pool_latency) == ([1, 3, 0], 6.0)
    assert result.origin.tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]
    assert repr(result) == "ExchangedDataset(4 own samples, 0 arrivals in memory)"
    assert list(pickle.loads(pickle.dumps(result))) == WORDS


@pytest.mark.parametrize("table", ["clusters", "origin", "pool", "private", "sent", "sizes"])
def test_tables_are_read_only(table):
    result = tfs.exchange_samples(WORDS, [0] * 4, transition=[[1]])
    with pytest.raises(ValueError, match="read-only"):
        getattr(result, table)[...] = 1


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_outside_is_refused(index):
    result = tfs.exchange_samples(WORDS, [0] * 4)
    with pytest.raises(IndexError, match=f"index {index} is outside"):
        result[index]
    with pytest.raises(IndexError, match=f"index {index} is outside"):
        next(iter(tfs.ShardLoader(result, batch_sampler=[[0, index]], collate_fn=list)))


def test_samples_that_stay_are_never_read_or_encoded():
    stays, reads = object(), []

    class Watched(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    result = tfs.exchange_samples(Watched([stays] * 3), [0] * 3)
    assert reads == []
    assert (result[1], reads) == (stays, [1])


def test_a_subclass_of_array_dataset_reads_its_own_way():
    class Negated(tfs.ArrayDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    result = tfs.exchange_samples(Negated(torch.ones(2)), [0, 0])
    assert [
        value.item()
        for value in next(iter(tfs.ShardLoader(result, batch_sampler=[[0, 1]], collate_fn=list)))
    ] == [-1, -1]


def test_a_launched_job_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        tfs.exchange_samples(WORDS, [0] * 4)


def test_the_package_imports_without_fcntl():
    code = "import sys; sys.modules['fcntl'] = None; from torchfedshard import *"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_result_has_no_constructor():
    with pytest.raises(TypeError, match="exchange_samples"):
        ExchangedDataset(WORDS)


def test_the_loser_of_a_race_for_a_store_is_told_so(tmp_path):
    def other_job(sent):
        tfs.exchange_samples(["won"], [0], max_moves=0, store=tmp_path)
        return True

    with pytest.raises(ValueError, match=f"another job .* store='{tmp_path}'"):
        tfs.exchange_samples(["lost"], [0], max_moves=0, store=tmp_path, approve=other_job)
    assert [path.name for path in tmp_path.iterdir()] == ["exchanged"]
    assert list(tfs.open_store(tmp_path, ["won"])) == ["won"]


def result_over_files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"id": range(200)}), folder / "rows.parquet", row_group_size=10)
    files = tfs.FileDataset(folder / "rows.parquet", cache_dir=folder)
    return tfs.exchange_samples(files, [0] * 200, max_moves=0)


@pytest.mark.parametrize("make", [tfs.DistributedShardSampler, tfs.ShardLoader])
def test_a_stored_state_over_files_goes_on_in_its_full_shuffle(make, repository, tmp_path):
    pytest.importorskip("pyarrow")
    stored = json.loads((repository / "tests/stored/silo-over-files-state-v3.json").read_text())
    result = result_over_files(tmp_path)
    assert list(tfs.DistributedShardSampler(result))[50:] != stored["rest"]
    assert list(tfs.DistributedShardSampler(result, layout="stride"))[50:] == stored["rest"]
    reader = make(result)
    reader.load_state_dict(stored["state"])
    assert [it if isinstance(it, int) else int(it["id"]) for it in reader] == stored["rest"]
