import json
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import torchfedshard as tfs

OWN = ["a", "b", "c", "d"]


@pytest.fixture
def store(repository, tmp_path):
    return shutil.copytree(repository / "tests/stored/silo-store-v1-records", tmp_path / "store")


def own_rows(dtype=np.int16):
    ids = np.arange(4, dtype=dtype)
    return tfs.ArrayDataset({"id": ids, "pair": torch.tensor(np.c_[ids, -ids]).bfloat16()})


def test_version_1_of_encoded_samples_opens_whole(store, specimens):
    result, wanted = tfs.open_store(store, OWN), specimens.specimens()
    own, arrived = list(result)[:3], list(result)[3:]
    assert (own, len(arrived)) == (["b", "c", "d"], 91)
    for name, value in arrived:
        specimens.assert_same(value, wanted[name])
    assert dict(arrived)["image with info"].info == wanted["image with info"].info
    assert result.clusters.tolist() == ["ours"] * 3 + ["theirs"] * len(arrived)
    assert result.origin[2:5].tolist() == [[0, 3], [1, 0], [1, 1]]
    assert (result.pool.tolist(), result.pool_latency) == ([0, 1], 3.0)
    assert result.sizes.tolist() == [len(result), 1]
    assert (result.private, result.sent) == (None, None)


def test_version_1_of_rows_opens_whole(repository):
    result = tfs.open_store(repository / "tests/stored/silo-store-v1-rows", own_rows())
    batch = next(iter(tfs.make_loader(result, 99, train=False)))
    assert batch["id"].tolist() == (result.origin @ [10, 1]).tolist() == [1, 2, 3, 10, 11, 12, 13]
    assert batch["pair"].equal(torch.stack([batch["id"], -batch["id"]], 1).bfloat16())


def test_version_2_opens_whole(repository):
    result = tfs.open_store(repository / "tests/stored/silo-store-v2", own_rows(), ids=OWN)
    ids = [sample["id"].item() for sample in result]
    assert ids == (result.origin @ [10, 1]).tolist() == [0, 2, 3, 10, 11, 12, 13]
    assert result.private.tolist() == [True] + [False] * 6
    assert (result.sent.tolist(), result.pool.tolist()) == ([[1, 1]], [1, 2])
    assert result.clusters.tolist() == ["ours"] * 3 + ["theirs"] * 4
    with pytest.raises(ValueError, match="rank 1 has the silo dataset of rank 0"):
        list(tfs.DistributedShardSampler(result, 2, 1, tail="uneven"))


def test_version_3_of_rows_opens_whole(repository):
    store = repository / "tests/stored/silo-store-v3"
    result = tfs.open_store(store, own_rows())
    ids = [sample["id"].item() for sample in result]
    assert ids == (result.origin @ [10, 1]).tolist() == [0, 2, 3, 10, 11, 12, 13]
    assert result.private.tolist() == [True] + [False] * 6
    assert (result.sent.tolist(), result.pool.tolist()) == ([[1, 1], [2, 1], [3, 1]], [1, 2])
    assert result.clusters.tolist() == ["ours"] * 3 + ["theirs"] * 4


def test_version_3_of_encoded_samples_opens_whole(repository, specimens):
    pairs = [(specimens.image_of("P"), number) for number in (0, 1, 2, 3, 10, 11, 12, 13)]
    result = tfs.open_store(repository / "tests/stored/silo-store-v3-records", pairs[:4])
    specimens.assert_same(list(result), pairs[:1] + pairs[2:])


def test_an_old_store_of_rows_keeps_the_receivers_transform(repository):
    own = tfs.ArrayDataset(own_rows().data, batch_transform=lambda batch: -batch["id"])
    result = tfs.open_store(repository / "tests/stored/silo-store-v2", own, ids=OWN)
    assert list(map(int, result)) == [0, -2, -3, -10, -11, -12, -13]


def test_an_old_store_without_ids_needs_its_mask_again(repository, tmp_path):
    store = shutil.copytree(repository / "tests/stored/silo-store-v2", tmp_path / "store")
    manifest = json.loads((path := store / "exchanged/manifest.json").read_text())
    manifest["content"] |= {"ids": None, "sizes": [7]}
    manifest["crc32"] = zlib.crc32(json.dumps(manifest["content"], sort_keys=True).encode())
    path.write_text(json.dumps(manifest))
    old = tfs.open_store(store, own_rows())
    with pytest.raises(ValueError, match="whether its dataset was reordered; pass private="):
        tfs.exchange_samples(old, old.clusters)
    with pytest.raises(ValueError, match="would put private samples in its pool"):
        old.gather_pool()
    new = tfs.exchange_samples(old, old.clusters, private=old.private, max_moves=0, pool_size=6)
    assert sorted(sample["id"] for sample in new.gather_pool()) == [2, 3, 10, 11, 12, 13]


KINDS = {
    "arrays": lambda rows: tfs.ArrayDataset({"x": rows, "name": rows.astype(str).tolist()}),
    "tensors": lambda rows: TensorDataset(torch.tensor(rows)),
    "subset": lambda rows: Subset(tfs.ArrayDataset(np.arange(1000)), rows.tolist()),
    "concatenation": lambda rows: ConcatDataset(map(tfs.ArrayDataset, np.split(rows, 2))),
    "list": lambda rows: rows.tolist(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_refuses_its_samples_in_another_order(tmp_path, kind):
    rows, make = np.arange(1000), KINDS[kind]
    tfs.exchange_samples(make(rows), [0] * 1000, private=rows == 501, store=tmp_path)
    assert len(tfs.open_store(tmp_path, make(rows.copy()))) == 1000
    swapped = np.r_[:501, 502, 501, 503:1000]
    for other in (make(rows[::-1].copy()), make(swapped), tfs.TransformedDataset(make(rows), str)):
        with pytest.raises(
            ValueError, match=r"is not the one that the store|pass the ArrayDataset"
        ):
            tfs.open_store(tmp_path, other)


def test_a_store_knows_a_folder_by_its_file_names_wherever_it_is(vision, vision_root, tmp_path):
    photos = vision("ImageFolder")
    tfs.exchange_samples(photos, photos.targets, store=tmp_path / "store")
    moved = shutil.copytree(vision_root / "folder", tmp_path / "moved")
    assert len(tfs.open_store(tmp_path / "store", type(photos)(moved, loader=pytest.fail))) == 30
    next(moved.glob("3/*.png")).rename(moved / "3/new.png")
    with pytest.raises(ValueError, match="is not the one that the store"):
        tfs.open_store(tmp_path / "store", type(photos)(moved))


def test_a_store_reads_few_samples_and_none_with_ids(tmp_path):
    reads = set()
    dataset = tfs.TransformedDataset(range(10**4), reads.add)
    tfs.exchange_samples(dataset, [0] * 10**4, ids=range(10**4), store=tmp_path / "named")
    assert reads == set()
    tfs.exchange_samples(dataset, [0] * 10**4, private=np.arange(10**4) % 3 == 0, store=tmp_path)
    tfs.open_store(tmp_path, dataset)
    assert 32 < len(reads) <= 64


def test_a_dataset_that_a_store_could_not_know_again_is_refused(tmp_path):
    with pytest.raises(TypeError, match="or pass ids="):
        tfs.exchange_samples([object()], [0], store=tmp_path)
    with pytest.raises(ValueError, match="without its random transform"):
        tfs.exchange_samples(tfs.TransformedDataset([1], torch.rand), [0], store=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_store_opens_only_with_its_ids(tmp_path):
    tfs.exchange_samples(OWN, [0] * 4, ids=OWN, store=tmp_path)
    for same in (tuple(OWN), np.array(OWN), [Path(name) for name in OWN]):
        assert list(tfs.open_store(tmp_path, OWN, ids=same)) == OWN
    for other in (["b", "c", "d", "e"], OWN[::-1], ["ab", "", "c", "d"], range(4)):
        with pytest.raises(ValueError, match=r"ids differs .* added, removed or reordered"):
            tfs.open_store(tmp_path, OWN, ids=other)
    with pytest.raises(ValueError, match="was made with ids; pass the same"):
        tfs.open_store(tmp_path, OWN)


def test_ids_that_cannot_be_compared_are_refused(store):
    with pytest.raises(ValueError, match="made without ids"):
        tfs.open_store(store, OWN, ids=OWN)
    for ids in (OWN[1:], "abcd", set(OWN), [0.5] * 4, ["a", 1, 2, 3], [("a", 0)] * 4):
        with pytest.raises((TypeError, ValueError), match=r"^ids "):
            tfs.exchange_samples(OWN, [0] * 4, ids=ids)


def test_ids_carry_over_to_the_next_exchange(repository, tmp_path):
    first = tfs.open_store(repository / "tests/stored/silo-store-v2", own_rows(), ids=OWN)
    for name, ids in (("inherited", None), ("given", OWN)):
        tfs.exchange_samples(first, first.clusters, ids=ids, store=tmp_path / name)
        assert len(tfs.open_store(tmp_path / name, own_rows(), ids=OWN)) == 7
    with pytest.raises(ValueError, match="ids differs from the ids of the exchange"):
        tfs.exchange_samples(first, first.clusters, ids=OWN[::-1])


def test_another_dataset_is_refused(store, repository):
    with pytest.raises(ValueError, match=r"dataset has 3 samples, but .* one with 4"):
        tfs.open_store(store, OWN[1:])
    for other in (OWN, own_rows(np.int32)):
        with pytest.raises(ValueError, match="pass the ArrayDataset that it was made from"):
            tfs.open_store(repository / "tests/stored/silo-store-v1-rows", other)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), r"has \d+ bytes, not"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"), "does not match"),
    ],
)
def test_a_damaged_file_is_named(store, damage, message):
    damage(store / "exchanged/records-0.bin")
    with pytest.raises(ValueError, match=rf"is damaged: records-0\.bin {message}"):
        tfs.open_store(store, OWN)


def test_a_later_version_asks_for_an_upgrade(store):
    path = store / "exchanged/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 4}))
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        tfs.open_store(store, OWN)


def test_a_pickle_holds_the_place_and_notices_another_store_there(store, monkeypatch):
    monkeypatch.chdir(store.parent)
    pickled = pickle.dumps(tfs.open_store("store", OWN))
    monkeypatch.chdir(store)
    assert len(pickled) < 1500
    assert pickle.loads(pickled)[3][0] == "tensor bool"
    shutil.rmtree(store / "exchanged")
    tfs.exchange_samples(OWN, [0] * 4, store=store)
    with pytest.raises(ValueError, match="now holds another exchange"):
        pickle.loads(pickled)


def test_a_store_that_another_job_finishes_first_is_not_replaced(tmp_path, store, monkeypatch):
    fsync, late = os.fsync, tmp_path / "late"

    def finish_other_job(descriptor):
        shutil.copytree(store, late, dirs_exist_ok=True)
        fsync(descriptor)

    monkeypatch.setattr("os.fsync", finish_other_job)
    with pytest.raises(ValueError, match=r"another job has just written .*late"):
        tfs.exchange_samples(OWN, [0] * 4, store=late)
    assert [path.name for path in late.iterdir()] == ["exchanged"]
    assert tfs.open_store(late, OWN)[0] == "b"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
@pytest.mark.usefixtures("specimens")
def test_fuzzed_samples_and_stores(jobs, tmp_path):
    command = [sys.executable, jobs / "fuzz.py", "6000", tmp_path]
    job = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert job.returncode == 0, job.stderr
    outcomes = json.loads(job.stdout)
    assert len(outcomes) == 4
    assert min(outcomes.values()) > 10


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "tar"])
def test_a_store_over_files_from_before_their_columns_had_types(repository, tmp_path, ending):
    folder = repository / "tests/stored/silo-store-v3-files"
    files = tfs.FileDataset(folder / f"rows.{ending}", cache_dir=tmp_path)
    result = tfs.open_store(folder / ending, files)
    ids = (result.origin @ [10, 1]).tolist()
    assert ids[-4:] == [10, 11, 12, 13]
    assert {tuple(sample) for sample in result} == {files.columns}
    (batch,) = tfs.ShardLoader(result, batch_sampler=[list(range(len(ids)))])
    if ending == "tar":
        assert batch["txt"] == [b"%02d" % id if id % 2 else None for id in ids]
    else:
        assert {sample["mix"].dtype for sample in [*result, *files]} == {torch.float64}
        assert batch["tokens"].tolist() == [[id, 1] for id in ids]
        assert batch["w"] == [id if id % 2 else None for id in ids]
        assert batch["words"] == [["a"] * (id % 2) for id in ids]
        assert batch["boxes"] == [[{"at": [id, 2]}] if id % 2 else None for id in ids]
    with pytest.raises(ValueError, match="dataset is not the one"):
        tfs.open_store(folder / ending, torch.utils.data.Subset(files, [1, 0, 2, 3]))
