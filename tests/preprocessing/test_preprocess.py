"""preprocess: its results, the inputs that it takes, and its cache."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

import torchfedshard as tfs

STORED = Path(__file__).parents[1] / "stored"
RNG = np.random.default_rng(0)
TRAIN = RNG.integers(0, 256, (120, 5, 6), np.uint8), np.arange(120) % 6 + 1
TEST = RNG.integers(0, 256, (30, 5, 6), np.uint8), np.arange(30) % 6 + 1
SHARDS = partial(tfs.partition.sorted_shards, num_clients=3)
UNBALANCED = partial(tfs.partition.unbalanced_shards, num_clients=3, sorted_fraction=0.5)


@pytest.fixture
def run(tmp_path):
    defaults = {"train": TRAIN, "test": TEST, "partitioner": SHARDS, "cache_dir": tmp_path / "c"}
    return lambda **options: tfs.preprocess(**defaults | options)


def contents(data):
    splits = [*data.clients, data.test, *([] if data.valid is None else [data.valid])]
    return [(a.dtype, a.shape, a.tobytes()) for split in splits for a in split.data]


def assert_split(dataset, items, labels):
    np.testing.assert_array_equal(dataset[:][0].numpy(), np.float32(items) / 255, strict=True)
    np.testing.assert_array_equal(dataset[:][1].numpy(), labels, strict=True)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("one_hot", [True, False])
@pytest.mark.parametrize(("flatten", "shape"), [(True, (-1, 30)), (False, (-1, 1, 5, 6))])
def test_every_split_is_treated_alike(run, flatten, shape, one_hot, use_cache):
    def check(dataset, split, rows=slice(None)):
        items, labels = (array[np.isin(split[1], [2, 3, 6])][rows] for array in split)
        targets = np.float32(labels[:, None] == [2, 3, 6]) if one_hot else labels
        assert_split(dataset, items.reshape(shape), targets)

    valid = TEST[0][:3], TEST[1][:3]  # It lacks a kept label.
    options = {"flatten": flatten, "one_hot": one_hot, "use_cache": use_cache}
    data = run(valid=valid, keep_labels=[6, 2, 3], **options)
    assert data.partition == SHARDS(TRAIN[1][np.isin(TRAIN[1], [2, 3, 6])])
    assert data.classes.tolist() == [2, 3, 6]
    for client, rows in zip(data.clients, data.partition, strict=True):
        check(client, TRAIN, rows)
    check(data.test, TEST)
    check(data.valid, valid)


def test_value_ranges(run):
    split = np.array([[-1.0], [0.0], [3.0]] * 2), [0] * 6
    assert run(train=split, test=split, value_range=(-1, 3)).test[:3][0].tolist() == [
        [0],
        [0.25],
        [1],
    ]
    np.testing.assert_array_equal(run(value_range=None).test.data[0][:, 0], TEST[0], strict=True)
    for floats in (TEST[0] / 255, TEST[0].astype(float)):
        assert run(test=(floats, TEST[1])).test[:][0].equal(run().test[:][0])


def test_string_labels_and_empty_splits(run):
    train, test = (TRAIN[0], ["dog", "cat", "ox"] * 40), (TEST[0], ["ox"] * 30)
    uneven = tfs.Partition.from_indices([[1, 0], []])
    data = run(train=train, test=test, keep_labels={"cat", "dog"}, partitioner=lambda _: uneven)
    assert data.clients[0][:][1] == ["cat", "dog"]
    assert (len(data.clients[-1]), len(data.test), len(data.clients[:1])) == (0, 0, 1)
    assert data.valid is None


def test_other_containers_give_the_same(run):
    tensors = tuple(map(torch.from_numpy, TRAIN))
    pairs = [(Image.fromarray(item), int(label)) for item, label in zip(*TRAIN, strict=True)]
    narrow = [np.asfortranarray(TRAIN[0]), TRAIN[1].astype(np.uint8)[:, None]]
    expected = contents(run())
    for train in (tensors, TensorDataset(*tensors), tfs.ArrayDataset(TRAIN), pairs, narrow):
        data = run(train=train)
        assert data.from_cache
        assert contents(data) == expected


def test_a_frame_of_items_loses_no_digits(run):
    split = pd.DataFrame({"id": [2**53 + 1] * 6, "x": 0.5}), [0] * 6
    with pytest.raises(ValueError, match="train items has the integer"):
        run(train=split, test=split, value_range=None)


def test_cifar_and_subsets_of_it_match_to_tensor(run, vision):
    cifar = vision("CIFAR10", transform=transforms.ToTensor())
    subset = Subset(Subset(cifar, torch.arange(19, 3, -1)), range(0, 16, 2))
    data = run(train=subset, test=cifar)
    pairs = [(data.test[i], cifar[i]) for i in range(20)]
    pairs += zip(data.clients[1], (subset[i] for i in data.partition[1]), strict=True)
    assert all(torch.equal(ours[0], it[0]) and ours[1] == it[1] for ours, it in pairs)


def test_fashion_mnist(run, fashion_mnist_root):
    train, test = (datasets.FashionMNIST(fashion_mnist_root, train=flag) for flag in (True, False))
    partitioner = partial(tfs.partition.sorted_shards, num_clients=30)
    options = {"keep_labels": [0, 5, 9], "flatten": True, "one_hot": True}
    data = run(train=train, test=test, partitioner=partitioner, **options)
    assert repr(data) == (
        "Preprocessed(30 clients; 18,000 training and 3,000 test samples; from_cache=False)"
    )
    kept = np.flatnonzero(np.isin(train.targets, [0, 5, 9]))
    for client, rows in zip(data.clients, data.partition, strict=True):
        image, label = train[kept[rows[7]]]
        assert torch.equal(client[7][0], transforms.ToTensor()(image).flatten())
        assert data.classes[client[7][1].argmax()] == label
        assert client.data[1].any(axis=0).sum() <= 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep_labels": [1, 9]}, ValueError, "keep_labels has 9"),
        ({"keep_labels": ["1"]}, ValueError, "keep_labels has '1'"),
        ({"keep_labels": []}, ValueError, "keep_labels is empty"),
        ({"value_range": (0, 1)}, ValueError, r"train has values from 0 to 255, outside"),
        ({"value_range": (1, 1)}, ValueError, "low < high"),
        ({"value_range": 255}, TypeError, "value_range must be"),
        ({"test": (TEST[0] * np.nan, TEST[1])}, ValueError, "test has values from nan"),
        ({"test": (TEST[0], TEST[1] + 1), "one_hot": True}, ValueError, "test has the label 7"),
        ({"test": (TEST[0], ["a"] * 30)}, TypeError, "one type of label"),
        ({"test": (TEST[0][:, 1:], TEST[1])}, ValueError, "one shape"),
        ({"valid": (TEST[0], TRAIN[1])}, ValueError, "valid has 30 items and 120 labels"),
        ({"train": TRAIN[0]}, TypeError, r"train must be \(items, labels\)"),
        ({"train": ([[1], [1, 2]], [0, 1])}, ValueError, "different shapes"),
        ({"train": (TRAIN[0][:0], [])}, ValueError, "train has no samples"),
        ({"partitioner": SHARDS(TRAIN[1])}, TypeError, "partitioner must be a function"),
        ({"partitioner": lambda _: [[0]]}, TypeError, "must be a Partition"),
        (
            {"partitioner": lambda _: SHARDS(TRAIN[1]), "keep_labels": [1]},
            ValueError,
            "keep_labels has kept",
        ),
    ],
)
def test_bad_arguments_write_nothing(run, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        run(**options)
    assert not any(tmp_path.iterdir())


def test_the_second_call_maps_the_files(run):
    steps = []
    first, second = (run(progress=lambda *step: steps.append(step)) for _ in range(2))
    assert (first.from_cache, second.from_cache) == (False, True)
    assert steps == [(0, 150), (40, 150), (80, 150), (120, 150), (150, 150)]
    assert contents(first) == contents(second) == contents(pickle.loads(pickle.dumps(second)))
    assert all(isinstance(array, np.memmap) for array in second.clients[2].data + second.test.data)
    assert not run(use_cache=False).from_cache


def test_any_change_gives_another_entry(run):
    def changed(split, part):
        arrays = [array.copy() for array in split]
        arrays[part].flat[-1] ^= 4
        return tuple(arrays)

    changes = [
        {},
        *({"train": changed(TRAIN, part)} for part in (0, 1)),
        *({name: changed(TEST, part)} for part in (0, 1) for name in ("test", "valid")),
        {
            "train": (TRAIN[0].reshape(-1, 6, 5), TRAIN[1]),
            "test": (TEST[0].reshape(-1, 6, 5), TEST[1]),
        },
        {"keep_labels": [1, 2]},
        {"keep_labels": [1, 3]},
        {"flatten": True},
        {"one_hot": True},
        {"value_range": (0, 256)},
        {"value_range": None},
        {"partitioner": partial(SHARDS, seed=1)},
        {"partitioner": partial(UNBALANCED, size_exponent=1)},
        {"partitioner": partial(UNBALANCED, size_exponent=2)},
    ]
    assert not any(run(**change).from_cache for change in changes)
    assert all(run(**change).from_cache for change in changes)


def test_where_the_cache_lies(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert run(cache_dir=None, use_cache=False).folder is None
    assert not any(tmp_path.iterdir())
    assert run(cache_dir=None).folder.parent == tmp_path / ".cache" / "torchfedshard"
    assert run(cache_dir="~/here").folder.parent == tmp_path / "here"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert run(cache_dir=None).folder.parent == tmp_path / "xdg" / "torchfedshard"


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    "bit": lambda entry: flip_last_bit(entry / "client-1/items.npy"),
    "label": lambda entry: flip_last_bit(entry / "test/labels.npy"),
    "classes": lambda entry: flip_last_bit(entry / "classes.npy"),
    "short": lambda entry: os.truncate(entry / "client-2/items.npy", 200),
    "missing": lambda entry: shutil.rmtree(entry / "client-0"),
    "swapped": lambda entry: shutil.copy(entry / "client-0/items.npy", entry / "client-1"),
    "no manifest": lambda entry: (entry / "manifest.json").unlink(),
    "bad manifest": lambda entry: flip_last_bit(entry / "manifest.json"),
    "other manifest": lambda entry: (entry / "manifest.json").write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(run, damage):
    DAMAGE[damage](run().folder)
    data = run()
    assert not data.from_cache
    assert contents(data) == contents(run(use_cache=False))
    assert run().from_cache


def test_a_kill_in_mid_write_leads_to_a_rebuild(run, tmp_path):
    def die_halfway(done, total):
        if done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    writer = multiprocessing.get_context("fork").Process(target=partial(run, progress=die_halfway))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    (written,) = tmp_path.glob("c/*.partial/client-1/items.npy")
    written.with_name("stale").touch()
    data = run()
    assert not list(data.folder.rglob("stale"))
    assert not data.from_cache
    assert contents(data) == contents(run(use_cache=False))
    assert not list(tmp_path.glob("c/*.partial"))


def test_a_second_caller_waits_for_the_writer(run):
    with ThreadPoolExecutor(1) as pool:
        second = []

        def start_second(done, total):
            if done == 40:
                second.append(pool.submit(run))
                assert not wait(second, timeout=0.3).done

        assert not run(progress=start_second).from_cache
        assert second[0].result().from_cache


def test_a_partitioner_may_change_the_labels_that_it_gets(run):
    def careless(labels):
        partition = SHARDS(labels)
        labels[:] = 0
        return partition

    assert contents(run(partitioner=careless, use_cache=False)) == contents(run())


def test_a_clients_folder_opens_alone(run, tmp_path):
    data = run(one_hot=True)
    silo = shutil.copytree(data.folder / "client-1", tmp_path / "silo")
    expected = data.clients[1][:]
    shutil.rmtree(tmp_path / "c")
    own = tfs.ArrayDataset((np.load(silo / "items.npy", "r"), np.load(silo / "labels.npy")))
    assert all(map(torch.equal, own[:], expected))
    assert np.load(silo / "classes.npy").tolist() == [1, 2, 3, 4, 5, 6]


def test_many_classes_are_stored_once(run):
    split = np.zeros((4000, 1), np.uint8), np.arange(4000)
    data = run(train=split, test=split, partitioner=partial(SHARDS, num_clients=40))
    assert list(data.folder.rglob("classes.npy")) == [data.folder / "classes.npy"]
    assert np.load(data.folder / "classes.npy").tolist() == list(range(4000))
    assert sum(path.stat().st_size for path in data.folder.rglob("*.npy")) < 150_000
    assert run(train=split, test=split, partitioner=partial(SHARDS, num_clients=40)).from_cache
    few = split[0][:600], split[1][:600]
    assert len(np.load(run(train=few, test=few, one_hot=True).folder / "test/classes.npy")) == 600


def stored_call(cache_dir):
    split = np.arange(0, 240, 10, dtype=np.uint8).reshape(6, 2, 2), [7, 3, 5, 3, 7, 7]
    shards = tfs.Partition.from_indices([[4, 0], [1, 2, 3]])
    options = {"keep_labels": [3, 7], "one_hot": True, "cache_dir": cache_dir}
    return tfs.preprocess(split, split, partitioner=lambda _: shards, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_entry_of_each_version_opens(tmp_path, version):
    data = stored_call(shutil.copytree(STORED / f"cache-v{version}", tmp_path / "stored"))
    assert data.from_cache
    assert json.loads((data.folder / "manifest.json").read_text())["version"] == version
    items = np.array([[200, 210, 220, 230], [0, 10, 20, 30]]).reshape(2, 1, 2, 2)
    assert_split(data.clients[0], items, np.float32([[0, 1], [0, 1]]))
    assert contents(data) == contents(stored_call(tmp_path / "fresh"))


def test_a_target_transform_to_vectors_is_refused():
    mnist = pytest.importorskip("torchvision.datasets").MNIST
    dataset = mnist.__new__(mnist)
    dataset.data, dataset.targets = torch.zeros(6, 2, 2, dtype=torch.uint8), torch.arange(6) % 3
    dataset.transform, dataset.target_transform = None, lambda label: torch.eye(3)[label]
    with pytest.raises(ValueError, match=r"leave out the target_transform.*one_hot=True"):
        tfs.preprocess(dataset, dataset, partitioner=tfs.partition.by_id, use_cache=False)
