"""The index that is kept in ``cache_dir``."""

import hashlib
import json
import multiprocessing
import os
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest

import torchfedshard as tfs

STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "tar.gz"])
def test_a_machine_scans_each_file_once(folder, write, web, cache, tmp_path, ending):
    for number in range(6):
        write(folder / f"{number}.{ending}", range(100))
    tfs.FileDataset(web.urls(), cache_dir=tmp_path / "alone")
    alone, web.requests = sorted(web.requests), []

    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=tfs.FileDataset, args=[web.urls()]) for _ in range(4)]
    for step in ("start", "join"):
        for rank in ranks:
            getattr(rank, step)()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert len(tfs.FileDataset(web.urls())) == 600
    assert sorted(web.requests) == alone
    assert [path.suffix for path in cache.rglob("*") if path.is_file()] == [".arrow"] * 6


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "tar"])
def test_nothing_is_written_beside_the_data(folder, write, cache, ending):
    path = write(folder / f"a.{ending}", range(3))
    before = folder.stat().st_mtime_ns
    assert len(list(tfs.ShardLoader(tfs.FileDataset(folder), 1, num_workers=1))) == 3
    assert (list(folder.iterdir()), folder.stat().st_mtime_ns) == ([path], before)
    assert cache.exists() == (ending != "parquet")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_rewrite_of_the_same_size_is_noticed(folder, web, is_remote):
    for time, text in enumerate(['{"a":1}\n{"a":222}\n', '{"a":333}\n{"a":4}\n'], 1):
        (folder / "a.jsonl").write_text(text)
        os.utime(folder / "a.jsonl", (time, time))
        data = tfs.FileDataset(web.urls() if is_remote else folder)
        assert list(data) == [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("damage", ["removed", "emptied", "cut"])
def test_a_lost_index_is_made_again(folder, write, cache, damage):
    data = tfs.FileDataset(write(folder / "a.tar", range(3)))
    (index,) = cache.rglob("*.arrow")
    os.truncate(index, 0 if damage == "emptied" else index.stat().st_size - 20)
    if damage == "removed":
        shutil.rmtree(cache)
    assert data[2]["id"] == tfs.FileDataset(folder)[2]["id"] == b"2"


def place_stored(name, cache, version, content):
    """Serve ``content``, and put a stored index for it where docs/formats.md says."""
    memory = fsspec.filesystem("memory")
    memory.pipe_file(f"/stored/{name}", content)
    key = [f"memory:///stored/{name}", len(content), str(memory.info(f"/stored/{name}")["created"])]
    digest = hashlib.sha256(
        json.dumps(["stored", *key] if version > 1 else key).encode()
    ).hexdigest()
    path = cache / "files" / digest[:2] / f"v{version}-{digest[:32]}.arrow"
    path.parent.mkdir(parents=True)
    return Path(shutil.copy(STORED / f"file-index-v{version}/{name}.arrow", path))


def stored_data(name):
    return (STORED / "file-index-v1" / name).read_bytes()


def spoilt_for_a_scan(name):
    content = stored_data(name)
    spoilt = {"a.parquet": content[:-4] + b"GONE", "a.jsonl": content[:-1] + b"?"}
    return spoilt.get(name, b"?" + content[1:])


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.tar"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_released_index_is_read_or_made_again(cache, name, version):
    place_stored(
        name, cache, version, spoilt_for_a_scan(name) if version > 1 else stored_data(name)
    )
    data = tfs.FileDataset(f"memory://stored/{name}")
    assert [int(row["id"]) for row in data] == [4, 5, 6]
    assert data.columns[-2:] == ("id", "noise")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.tar"])
def test_a_released_state_loads_in_mid_epoch(name):
    stored = json.loads((STORED / "file-index-v1/states.json").read_text())[name]
    loader = tfs.ShardLoader(tfs.FileDataset(STORED / "file-index-v1" / name), 1)
    loader.load_state_dict(stored["state"])
    assert [int(batch["id"][0]) for batch in loader] == stored["rest"]


def test_an_index_of_a_newer_release_is_refused(cache):
    path = place_stored("a.jsonl", cache, 2, stored_data("a.jsonl"))
    content = path.read_bytes()
    assert b'"version": 2' in pa.ipc.open_file(content).schema.metadata[b"torchfedshard"]
    path.write_bytes(content.replace(b'"version": 2', b'"version": 3'))
    with pytest.raises(ValueError, match="format version 3, newer"):
        tfs.FileDataset("memory://stored/a.jsonl")
