"""Chains of file systems, and backends that offer less than S3 does."""

import io
import json
import os
import pickle
import tarfile
import zipfile

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

import torchfedshard as tfs


def ids_of(data):
    return [int(id) for batch in tfs.ShardLoader(data, 64, train=False) for id in batch["id"]]


class HubLike(fsspec.AbstractFileSystem):
    """Like Hugging Face's: it has no ``cat_file``, keeps listings, and has its own version keys."""

    protocol = "hublike"

    def __init__(self, **options):
        super().__init__(**options)
        self.listings = {}

    def ls(self, path, detail=True, **_):
        if path not in self.listings:
            names = [name for name in self.files if name.startswith(f"{path}/")]
            self.listings[path] = [
                {"name": name, "size": len(self.files[name][0]), "type": "file"}
                | self.files[name][1]
                for name in names
            ]
        return self.listings[path]

    def invalidate_cache(self, path=None):
        self.listings.clear()

    def _open(self, path, mode="rb", **options):
        return HubLikeFile(self, path, mode, **options)


class HubLikeFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched.append(len(data := self.fs.files[self.path][0][start:end]))
        return data


@pytest.fixture
def hub():
    HubLike.files, HubLike.fetched = {}, []
    fsspec.register_implementation("hublike", HubLike, clobber=True)
    return HubLike


def test_only_the_range_is_fetched_without_cat_file(folder, write, hub):
    content = write(folder / "a.parquet", range(2_000), group=100).read_bytes()
    hub.files["repo/a.parquet"] = content, {"blob_id": "1"}
    data = tfs.FileDataset("hublike://repo/a.parquet")
    hub.fetched.clear()
    assert ids_of(data) == list(range(2_000))
    assert sum(hub.fetched) < len(content)


@pytest.mark.parametrize("key", ["blob_id", "xet_hash", None])
def test_a_file_of_equal_size_is_not_read_with_an_old_index(hub, cache, key):
    for version, text in enumerate([b'{"id":1}\n{"id":222}\n', b'{"id":333}\n{"id":4}\n']):
        hub.files["repo/a.jsonl"] = text, {key: f"v{version}"} if key else {}
        data = pickle.loads(pickle.dumps(tfs.FileDataset("hublike://repo/a.jsonl")))
        hub.fetched.clear()
        assert ids_of(data) == [json.loads(line)["id"] for line in text.splitlines()]
        assert len(hub.fetched) == 1  # The copy for a worker does not scan again.
    assert len(list(cache.rglob("*.arrow"))) == (2 if key else 0)


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)
        return
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_whole_chain_names_a_file(folder, kind):
    cases = [("a", [1, 222]), ("b", [333, 4]), ("a", [55, 66])]
    for time, (name, ids) in enumerate(cases):
        path = folder / f"{name}.{kind}"
        write_archive(path, {"rows.jsonl": b'{"id":%d}\n{"id":%d}\n' % tuple(ids)})
        os.utime(path, (time // 2, time // 2))
        data = tfs.FileDataset(f"{kind}://rows.jsonl::{path}")
        assert ids_of(data) == ids
        assert str(path) in repr(data)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_members_of_an_archive_are_read_in_parallel(folder, write, tmp_path, kind):
    parts = [write(tmp_path / f"{at}.parquet", range(900 * at, 900 * at + 900)) for at in range(4)]
    write_archive(folder / f"a.{kind}", {part.name: part.read_bytes() for part in parts})
    assert ids_of(tfs.FileDataset(f"{kind}://*.parquet::{folder}/a.{kind}")) == list(range(3_600))


@pytest.mark.parametrize("chain", ["simplecache", "filecache", "blockcache", "zip://::simplecache"])
def test_a_caching_chain_is_refused(folder, write, web, chain):
    write(folder / "a.parquet", range(3))
    with pytest.raises(ValueError, match=f"remove '{chain.rpartition(':')[2]}::' from the URL"):
        tfs.FileDataset(f"{chain}::{web.urls()[0]}")
    assert web.requests == []
