"""``torchfedshard prepare``."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import FashionMNIST

import torchfedshard as tfs
from torchfedshard.cli import main

IMAGES = np.arange(240, dtype=np.uint8).reshape(40, 2, 3)
LABELS = np.arange(40, dtype=np.uint8) % 4
SCHEME = ["--scheme", "sorted_shards", "--clients", "2"]


@pytest.fixture
def prepare(tmp_path, capsys):
    def run(source, *flags):
        status = main(["prepare", str(source), "-o", str(tmp_path / "out"), *SCHEME, *flags])
        output = capsys.readouterr()
        return status, Path(output.out.strip()), output.err.splitlines()

    return run


def write_idx(folder, names, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        array = IMAGES if "images" in name else LABELS
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        (folder / name).write_bytes(pack(header + array.tobytes()))


def names(pattern):
    return [
        pattern.format(split=split, content=content, rank=rank)
        for split in ("train", "t10k")
        for content, rank in (("images", 3), ("labels", 1))
    ]


def test_it_reports_progress_and_then_finds_the_entry(prepare, tmp_path):
    write_idx(tmp_path / "data", names("{split}-{content}-idx{rank}-ubyte.gz"), gzip.compress)
    flags = ["--keep-labels", "1, 3", "--flatten", "--one-hot"]
    status, folder, log = prepare(tmp_path / "data", *flags)
    assert status == 0
    assert " 0/40 " in log[1]
    assert " 40/40 " in log[-2]
    assert log[-1] == "Wrote 2 clients of 10 to 10 samples, and 20 test samples, in"
    items, labels = (np.load(folder / "test" / name) for name in ("items.npy", "labels.npy"))
    np.testing.assert_array_equal(items, np.float32(IMAGES[1::2].reshape(20, 6)) / 255)
    assert labels.tolist() == [[1, 0], [0, 1]] * 10
    assert prepare(tmp_path / "data", *flags) == (0, folder, [log[-1].replace("Wrote", "Found")])


def test_every_layout_gives_the_same_entry(prepare, tmp_path):
    write_idx(tmp_path / "a/MNIST/raw", names("{split}-{content}-idx{rank}-ubyte"))
    write_idx(
        tmp_path / "a/MNIST/raw", names("{split}-{content}-idx{rank}-ubyte.gz"), gzip.compress
    )
    write_idx(tmp_path / "b", names("{split}-{content}.idx{rank}-ubyte"))
    write_idx(tmp_path / "c", names("emnist-digits-{split}-{content}-idx{rank}-ubyte"))
    np.savez(tmp_path / "d.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES, y_test=LABELS)
    results = [prepare(tmp_path / source)[:2] for source in ("a", "a/MNIST", "b", "c", "d.npz")]
    assert results == [(0, results[0][1])] * 5


@pytest.mark.parametrize("valid", ["valid", "val", "validation"])
def test_an_npz_file_with_names_and_a_validation_split(prepare, tmp_path, valid):
    arrays = {"x": IMAGES, "y": np.array(list("abcd"))[LABELS]}
    splits = {f"{k}_{split}": a for split in ("train", "test", valid) for k, a in arrays.items()}
    np.savez_compressed(tmp_path / "d.npz", **splits)
    _, folder, _ = prepare(tmp_path / "d.npz", "--keep-labels", "b", "--value-range", "none")
    np.testing.assert_array_equal(np.load(folder / "valid/items.npy")[:, 0], IMAGES[1::4])


def test_arrays_that_are_not_used_are_named(prepare, tmp_path):
    arrays = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS}
    np.savez(tmp_path / "d.npz", **arrays, x_val=IMAGES, x_dev=IMAGES, y_dev=LABELS)
    status, folder, log = prepare(tmp_path / "d.npz")
    assert (status, (folder / "valid").exists()) == (0, False)
    assert log[0].startswith("Not used: 'x_val', 'x_dev', 'y_dev' in ")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("absent", [], "No such file"),
        ("one/train-images-idx3-ubyte", [], "neither a folder of IDX files nor"),
        (".", [], "no IDX file of train images"),
        ("two", [], "several files of train images"),
        ("few.npz", [], "lacks y_train, x_test, y_test"),
        ("objects.npz", [], "objects.npz cannot be read"),
        ("one", ["--keep-labels", "shirt"], "--keep-labels must be integers"),
        ("one", ["--keep-labels", "7"], "keep_labels has 7"),
        ("one", ["--value-range", "255"], "must be LOW,HIGH"),
    ],
)
def test_errors_take_one_line(prepare, tmp_path, source, flags, message):
    for folder, prefix in (("one", ""), ("two", "a-"), ("two", "b-")):
        write_idx(tmp_path / folder, names(prefix + "{split}-{content}-idx{rank}-ubyte"))
    np.savez(tmp_path / "few.npz", x_train=IMAGES)
    np.savez(tmp_path / "objects.npz", x_train=[None], y_train=[0], x_test=[0], y_test=[0])
    status, _, (line,) = prepare(tmp_path / source, *flags)
    assert status != 0
    assert message in line


def test_python_finds_what_it_made_of_fashion_mnist(prepare, fashion_mnist_root, tmp_path):
    _, folder, _ = prepare(fashion_mnist_root, "--keep-labels", "0,9")
    data = tfs.preprocess(
        FashionMNIST(fashion_mnist_root),
        FashionMNIST(fashion_mnist_root, train=False),
        partitioner=lambda labels: tfs.partition.sorted_shards(labels, 2),
        keep_labels=[0, 9],
        cache_dir=tmp_path / "out",
    )
    assert (data.from_cache, data.folder, len(data.clients[1])) == (True, folder, 6000)
