"""Every format but text tables."""

import gzip
import json
import struct
from decimal import Decimal

import numpy as np
import pytest

from torchfedshard import read_labels
from torchfedshard._formats.idx import read_idx
from torchfedshard._formats.labels import limits

IDX_CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}
LEAF = {
    "users": ["zoe", "al"],
    "num_samples": [2, 1],
    "user_data": {"al": {"x": [[0]], "y": [7.0]}, "zoe": {"x": [[0], [0]], "y": [5.0, 6]}},
}


def as_idx(array):
    header = struct.pack(
        f">xxBB{array.ndim}I", IDX_CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize(
    ("array", "column", "expected"),
    [
        (np.array([3, 1], ">i2"), None, [3, 1]),
        (np.array([[3], [1]], "u1"), None, [3, 1]),
        (np.array([3, 1], "f4"), None, [3, 1]),
        (np.array([0.5, 1]), None, [0.5, 1.0]),
        (np.array(["NA", "007"]), None, ["NA", "007"]),
        (np.array([True, False]), None, [True, False]),
        (np.eye(3)[[2, 0]], None, [2, 0]),
        (np.asfortranarray([[1, 2], [3, 4]]), 1, [2, 4]),
        (np.array([(1, 2), (3, 4)], [("id", "i4"), ("Label", "i4")]), None, [2, 4]),
    ],
)
def test_npy(tmp_path, array, column, expected):
    np.save(tmp_path / "l.npy", array)
    labels = read_labels(tmp_path / "l.npy", column)
    assert repr(labels.tolist()) == repr(expected)
    assert type(labels) is np.ndarray
    assert labels.flags.writeable


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.array(["a"], object), {}, "pickled objects"),
        (np.array([1, np.nan]), {}, "nan in row 1"),
        (np.zeros(0), {}, "has no labels"),
        (2 * np.eye(3), {}, "3 values for each sample.*column= or --column, from 0 to 2$"),
        (np.ones((2, 3)), {}, "not one-hot.*multilabel_dirichlet"),
        (np.eye(3), {"column": "label"}, "not 'label'"),
        (np.eye(3), {"column": -1}, "column must be at least 0"),
        (np.zeros((2, 2, 2)), {}, "labels, not of samples"),
        (np.arange(3), {"header": True}, "header applies to text tables"),
    ],
)
def test_bad_npy(tmp_path, array, options, message):
    np.save(tmp_path / "l.npy", array)
    with pytest.raises(ValueError, match=message):
        read_labels(tmp_path / "l.npy", **options)


def test_an_npy_header_that_claims_terabytes_is_refused(tmp_path):
    with (tmp_path / "l.npy").open("wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (2**40,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="truncated"):
        read_labels(tmp_path / "l.npy")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("dtype", IDX_CODES)
@pytest.mark.parametrize("shape", [(), (0, 3), (6,), (2, 3, 4)])
def test_idx_of_any_type_and_rank(tmp_path, shape, dtype, pack):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    found = read_idx(written(tmp_path / "idx", pack(as_idx(array))))
    assert (found.dtype, found.shape, found.tolist()) == (array.dtype, shape, array.tolist())
    assert found.flags.writeable


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\0\0\x08\x01\0\0", "truncated: it ends within its header"),
        (b"\0\0\x08\x01\0\0\0\x03ab", "truncated: the shape"),
        (b"\0\0\x08\x01\0\0\0\x01ab", "damaged: it has more bytes"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "above the limit of 16 GiB"),
        (b"\0\0\x08\x01" + b"\xff" * 4, "over 200,000,000 rows"),
        (as_idx(np.zeros((1, 2, 2), "u1")), "labels, not of samples"),
    ],
)
def test_bad_idx(tmp_path, content, message, pack):
    with pytest.raises(ValueError, match=message):
        read_labels(written(tmp_path / "idx", pack(content)))


def test_parquet(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "train-00000"
    columns = {
        "Label": arrow.array(["NA", "007", "NA"]).dictionary_encode(),
        "age": [0.5, 2, 3],
        "id": [2**62 + 1, 1, 2],
        "price": [Decimal("0.5"), Decimal(2), Decimal(3)],
        "holes": [1, None, 2],
    }
    parquet.write_table(arrow.table(columns), path, row_group_size=2)
    assert read_labels(path).tolist() == ["NA", "007", "NA"]
    assert read_labels(path, "AGE").tolist() == [0.5, 2, 3]
    assert read_labels(path, 2).tolist() == [2**62 + 1, 1, 2]
    assert read_labels(path, "price").tolist() == [0.5, 2, 3]
    with pytest.raises(ValueError, match="no 'holes' in row 1"):
        read_labels(path, "holes")
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    with pytest.raises(ValueError, match="over 2 rows"):
        read_labels(path)
    with pytest.raises(ValueError, match="truncated or damaged"):
        read_labels(written(path, path.read_bytes()[:-20]))


def test_leaf_follows_the_list_of_users_and_the_names_of_files(tmp_path):
    path = written(tmp_path / "b.json", LEAF)
    assert repr(read_labels(path).tolist()) == "[5, 6, 7]"
    assert read_labels(path, "user").tolist() == ["zoe", "zoe", "al"]
    assert read_labels(written(tmp_path / "wide", json.dumps(LEAF).encode("utf-16")))[2] == 7
    written(tmp_path / "a.json", {"users": ["bo"], "user_data": {"bo": {"y": [9]}}})
    assert read_labels(tmp_path).tolist() == [9, 5, 6, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"labels": [1, 2]}, "not LEAF's"),
        (b'{"y": 1}\n{"y": 2\n', "line 2, is not valid JSON"),
        (b'{"y": 1}\n{"z": 2}\n', "no 'y' in row 1"),
        (b"[" * 100_000, "not valid JSON"),
        ((json.dumps(LEAF) + "\n").encode() * 2, "several of LEAF's documents"),
        (LEAF | {"users": ["zoe"]}, "each user"),
        (
            {"users": ["a"], "num_samples": [3], "user_data": {"a": {"y": [1, 2]}}},
            "'a' 3 samples but 2 labels",
        ),
        ({"users": ["a"], "user_data": {"a": {"x": [0], "y": [1, 2]}}}, "1 samples but 2 labels"),
        ({"users": ["a"], "user_data": {"a": {"y": [1, None]}}}, "None at row 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_leaf(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_labels(written(tmp_path / "l.json", content))


def test_an_image_folder_gives_torchvisions_targets(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    files = "b/1.png b/x/2.JPG b/notes.txt b/.3.webp B/1.jpeg 10/1.bmp 10/2.gif 9/1.tif 9/2.ppm"
    for name in [*files.split(), "a b/1.tiff", "a b/2.pgm", "loose.png", "meta.json"]:
        written(tmp_path / name, b"")
    (tmp_path / "linked").symlink_to(tmp_path / "b")
    assert read_labels(tmp_path).tolist() == datasets.ImageFolder(tmp_path).targets


def test_bad_image_folders(tmp_path):
    with pytest.raises(ValueError, match="neither a subfolder for each class"):
        read_labels(tmp_path)
    written(tmp_path / "cat" / "1.png", b"")
    with pytest.raises(ValueError, match="no column 'label'"):
        read_labels(tmp_path, "label")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    with pytest.raises(ValueError, match="ipynb_checkpoints has no images"):
        read_labels(tmp_path)
    (tmp_path / "cat" / "up").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="links back"):
        read_labels(tmp_path)


def test_qmnist(public_data):
    path = public_data / "qmnist" / "qmnist-train-labels-idx2-int.gz"
    assert read_labels(path, 0)[:5].tolist() == [5, 0, 4, 1, 9]
    writers = read_labels(path, 2)
    assert (len(writers), len(set(writers))) == (60_000, 539)


def test_places_lt(public_data):
    path = public_data / "places-lt" / "Places_LT_train.txt.gz"
    lines = gzip.decompress(path.read_bytes()).splitlines()
    assert read_labels(path).tolist() == [int(line.split()[1]) for line in lines]


def test_leaf_synthetic(public_data):
    path = public_data / "leaf-format" / "synthetic_1_1_test.json"
    labels, users = read_labels(path), read_labels(path, "user")
    assert (labels.dtype, len(labels), labels[:5].tolist()) == (np.int64, 1084, [4, 4, 4, 3, 4])
    stated = json.loads(path.read_text())["num_samples"]
    assert np.unique(users, return_counts=True)[1].tolist() == stated


def test_a_mindrecord_set(repository):
    folder = repository / "tests" / "datasets" / "mindrecord" / "c_multi"
    rows = json.loads((folder / "set.expected.json").read_text())["rows"]
    expected = np.ravel([row["id"]["value"] for row in rows]).tolist()
    assert read_labels(folder / "part.mindrecord2", "ID").tolist() == expected
    with pytest.raises(ValueError, match="no column 'kind' among"):
        read_labels(folder / "part.mindrecord2", "kind")
