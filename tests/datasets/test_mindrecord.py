"""MindRecordDataset against files that MindSpore wrote, and against broken ones."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
from torch.utils.data import DataLoader

import torchfedshard as tfs

FIXTURES = Path(__file__).parent / "mindrecord"
TYPES = FIXTURES / "b_types" / "types.mindrecord"


def assert_cell(value, cell):
    if isinstance(value, str | bytes):
        assert isinstance(value, str) == (cell["dtype"] == "str")
        data = value.encode() if isinstance(value, str) else value
        if "sha256" in cell:
            assert hashlib.sha256(data).hexdigest() == cell["sha256"]
        else:
            assert data == (bytes.fromhex(cell["hex"]) if "hex" in cell else cell["value"].encode())
        return
    numbers = [float(number) if isinstance(number, str) else number for number in cell["value"]]
    expected = np.array(numbers, cell["dtype"]).reshape(cell["shape"])
    np.testing.assert_array_equal(value, expected, strict=True)
    assert (np.signbit(value) == np.signbit(expected)).all()


def assert_rows(dataset, rows):
    assert len(dataset) == len(rows)
    backwards = list(range(len(rows)))[::-1]
    columns = {name: dataset.column(name) for name in dataset.columns}
    assert all(len(column) == len(rows) for column in columns.values())
    for index, batched in zip(
        backwards,
        next(iter(tfs.ShardLoader(dataset, batch_sampler=[backwards], collate_fn=list))),
        strict=True,
    ):
        assert dataset[index].keys() == batched.keys() == rows[index].keys()
        for name, cell in rows[index].items():
            for value in (dataset[index][name], batched[name], columns[name][index]):
                assert_cell(value, cell)


def assert_matches(path):
    expected = json.loads(path.read_text())
    names = expected["dataset_files"]
    files = path.parent / names if isinstance(names, str) else [path.parent / n for n in names]
    dataset = tfs.MindRecordDataset(files, expected["columns_list"])
    assert list(dataset.columns) == expected["columns"]
    assert_rows(dataset, expected["rows"])


def with_header(data, change):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    size = header["header_size"]
    change(header)
    text = json.dumps(header).encode()
    return (len(text).to_bytes(8, "little") + text).ljust(size, b"\0") + data[size:]


def write(path, schema, blobs, raws=None, version="3.0", header_size=16384):
    """Write one row group, whose records are given as they are stored."""
    raws = raws or [{"id": 0}] * len(blobs)
    blob_page, raw_page = (
        b"".join(len(record).to_bytes(8, "little") + record for record in records)
        for records in (blobs, map(msgpack.packb, raws))
    )
    blob_fields = [name for name, it in schema.items() if "shape" in it or it["type"] == "bytes"]
    page_size = max(len(blob_page), len(raw_page))
    rows = {"page_type_id": 0, "start_row_id": 0, "end_row_id": len(blobs)}
    groups = {"row_group_ids": [{"id": 0, "offset": 0}]}
    header = {
        "version": version,
        "header_size": header_size,
        "page_size": page_size,
        "schema": [{"schema": schema, "blob_fields": blob_fields}],
        "shard_addresses": [path.name],
        "shard_id": 0,
        "page": [
            {"page_id": 0, "page_type": "BLOB_DATA", "page_size": len(blob_page)} | rows,
            {"page_id": 1, "page_type": "RAW_DATA", "page_size": len(raw_page)} | groups,
        ],
    }
    text = json.dumps(header).encode()
    opening = (len(text).to_bytes(8, "little") + text).ljust(header_size, b"\0")
    path.write_bytes(opening + blob_page.ljust(page_size, b"\0") + raw_page)
    return path


def packed(numbers):
    codes = [next(c for c in range(4) if max(n, ~n) < 2 ** (8 * 2**c - 1)) for n in numbers]
    bits = "".join(f"{code:02b}" for code in codes) + "00" * (-len(codes) % 4)
    values = (n.to_bytes(2**c, "little", signed=True) for n, c in zip(numbers, codes, strict=True))
    code_bytes = int("0" + bits, 2).to_bytes(len(bits) // 8, "big")
    return len(numbers).to_bytes(4, "big") + code_bytes + b"".join(values)


@pytest.fixture
def parts(tmp_path):
    return [Path(shutil.copy(FIXTURES / f"c_multi/part.mindrecord{n}", tmp_path)) for n in range(3)]


@pytest.fixture(scope="module")
def set_ids():
    return tfs.MindRecordDataset(FIXTURES / "c_multi/part.mindrecord0").column("id").tolist()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.expected.json")), ids=lambda p: p.name)
def test_reads_what_mindspore_reads(path):
    assert_matches(path)


@pytest.mark.parametrize("name", ["v2_0_set/aclImdb", "v3_0_2020/testdata"])
def test_reads_mindspores_own_old_files(public_data, name):
    assert_matches(public_data / "mindrecord" / f"{name}.expected.json")


def test_empty_arrays_keep_their_shape():
    rows = json.loads((FIXTURES / "b_types/empty_arrays.written.json").read_text())["rows"]
    assert_rows(tfs.MindRecordDataset(FIXTURES / "b_types/empty_arrays.mindrecord"), rows)


@pytest.mark.parametrize("version", ["2.0", "3.0"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_of_every_width_and_count(tmp_path, version, dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    rows = [
        rng.integers(info.min, info.max, n, dtype) >> rng.integers(0, info.bits, n, dtype)
        for n in range(90)
    ]
    blobs = [packed(row.tolist()) if version == "3.0" else row.tobytes() for row in rows]
    path = write(tmp_path / "f", {"ids": {"type": dtype, "shape": [-1]}}, blobs, version=version)
    for value, row in zip(tfs.MindRecordDataset(path).column("ids"), rows, strict=True):
        np.testing.assert_array_equal(value, row, strict=True)


def test_a_long_column_is_ragged_if_any_row_differs(tmp_path):
    schema = {"x": {"type": "float32", "shape": [-1]}, "n": {"type": "int32"}}
    raws = [{"n": n} for n in range(2**14 + 1)]
    dataset = tfs.MindRecordDataset(write(tmp_path / "f", schema, [bytes(4)] * 2**14 + [b""], raws))
    assert [len(row) for row in dataset.column("x")[-2:]] == [1, 0]
    assert dataset.column("n").tolist() == list(range(2**14 + 1))


def test_indexing_and_columns():
    dataset = tfs.MindRecordDataset(str(TYPES), "i32")
    assert dataset[-1] == dataset[np.int64(22)] == list(dataset)[22]
    assert dataset.column("grid32").shape == (23, 2, 3)
    assert repr(dataset) == "MindRecordDataset(23 rows; i32: int32)"
    for index in (23, -24):
        with pytest.raises(IndexError, match=f"index {index} is outside"):
            dataset[index]
    with pytest.raises(TypeError, match="index must be an integer"):
        dataset["i32"]
    with pytest.raises(ValueError, match=r"columns has 'label'.*'payload'"):
        tfs.MindRecordDataset(TYPES, ["label"])
    with pytest.raises(ValueError, match="each once"):
        tfs.MindRecordDataset(TYPES, ["i32", "i32"])
    with pytest.raises(ValueError, match="files is empty"):
        tfs.MindRecordDataset([])
    with pytest.raises(TypeError, match="files must be a path"):
        tfs.MindRecordDataset(3)


def test_changing_a_sample_does_not_change_the_dataset():
    dataset = tfs.MindRecordDataset(FIXTURES / "a_census/train.mindrecord")
    dataset[0]["data"][0] = -1
    assert dataset[0]["data"][0] == 47


def test_a_subclass_sees_every_sample():
    class Ids(tfs.MindRecordDataset):
        def __getitem__(self, index):
            return int(super().__getitem__(index)["id"]) + 100

    loader = tfs.make_loader(Ids(FIXTURES / "c_multi/part.mindrecord0"), 3, train=False)
    assert next(iter(loader)).tolist() == [100, 101, 102]


def test_a_renamed_file_under_the_home_folder(tmp_path, monkeypatch):
    shutil.copy(TYPES, tmp_path / "dätä [1].bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert len(tfs.MindRecordDataset("~/dätä [1].bin")) == 23


def test_a_set_with_one_file_renamed(parts, set_ids):
    renamed = parts[1].rename(parts[1].with_name("other1"))
    assert tfs.MindRecordDataset(renamed).column("id").tolist() == set_ids


def test_a_renamed_set_is_not_mixed_with_the_one_that_took_its_name(parts, set_ids):
    for number, part in enumerate(parts):
        part.rename(part.with_name(f"old.mr{number}"))
        shutil.copy(TYPES, part)
    assert tfs.MindRecordDataset(parts[0].with_name("old.mr2")).column("id").tolist() == set_ids


def test_a_set_that_cannot_be_told_is_refused(parts):
    with pytest.raises(ValueError, match=r"was written as part\.mindrecord0"):
        tfs.MindRecordDataset(shutil.copy(parts[0], parts[0].with_name("copy")))
    shutil.copy(parts[2], parts[1])
    with pytest.raises(ValueError, match="mindrecord1 is not file 1 of the set"):
        tfs.MindRecordDataset(parts[0])
    parts[1].unlink()
    with pytest.raises(ValueError, match=r"incomplete: part\.mindrecord1 is missing"):
        tfs.MindRecordDataset(parts[0])
    assert len(tfs.MindRecordDataset([parts[0], parts[2], parts[0]])) == 48
    with pytest.raises(ValueError, match="different columns"):
        tfs.MindRecordDataset([parts[0], TYPES])


@pytest.mark.parametrize("name", ["../part.mindrecord1", "{}/part.mindrecord1", "a\\b", "..", ""])
def test_a_header_cannot_name_a_file_in_another_folder(parts, tmp_path, name):
    names = ["part.mindrecord0", name.format(tmp_path), "part.mindrecord2"]
    path = tmp_path / "inner" / "part.mindrecord0"
    path.parent.mkdir()
    path.write_bytes(with_header(parts[0].read_bytes(), lambda h: h.update(shard_addresses=names)))
    with pytest.raises(ValueError, match="as a file of its set"):
        tfs.MindRecordDataset(path)


BROKEN = {
    "is encrypted": lambda data: data[::-1] + b"\0\0\0\0AES-GCMENCRYPT",
    "is truncated: it has 51,420": lambda data: data[:-1],
    "is truncated: it has 100": lambda data: data[:100],
    "is incomplete": lambda data: bytes(16384) + data[16384:],
    "is incomplete: it has no header": lambda data: b"",
    "is not a MindRecord file;": lambda data: b"label,text\n1,a\n",
    "is not a MindRecord file; pass": lambda data: b"\2" + bytes(7) + b"{}",
    "is not a MindRecord file; pass one": lambda data: b"\xff" * 8 + data[8:],
    "leave out the '.db'": lambda data: b"SQLite format 3\0" + bytes(99),
    "not valid JSON": lambda data: data[:20] + b"\xff" + data[21:],
    "version '4.0'": lambda data: with_header(data, lambda h: h.update(version="4.0")),
    "cannot hold": lambda data: with_header(data, lambda h: h["page"][0].update(end_row_id=2**60)),
    "pages overlap": lambda data: with_header(data, lambda h: h["page"][1].update(page_id=0)),
    "longer than the space": lambda data: data[:16384] + b"\xff" * 8 + data[16392:],
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_says_what_is_wrong(tmp_path, message):
    path = tmp_path / "file"
    path.write_bytes(BROKEN[message](TYPES.read_bytes()))
    with pytest.raises(ValueError, match=message) as error:
        tfs.MindRecordDataset(path)
    assert str(path) in str(error.value)


def test_a_hashed_file_reads_as_a_plain_one(tmp_path):
    (tmp_path / "f").write_bytes(TYPES.read_bytes() + b"0" * 64 + b"\0\0\0\x40HASH")
    assert len(tfs.MindRecordDataset(tmp_path / "f")) == 23


@pytest.mark.parametrize(
    ("blob", "label", "message"),
    [
        (b"\xff\xff\xff\xff\0\0", 0, "cut short"),
        (packed([1, 300])[:-1], 0, "cut short"),
        (packed([1, 2]) + b"\0", 0, "left over"),
        (packed([1, 2**40]), 0, "wider than its type"),
        (packed([1, 2, 3]), 0, r"3 numbers for the shape \[2\]"),
        (packed([1, 2]), 2**31, "not all int32"),
        (packed([1, 2]), "one", "not all int32"),
        (packed([1, 2]), [1], "not a MessagePack map"),
    ],
)
def test_a_damaged_row_names_its_file(tmp_path, blob, label, message):
    schema = {"ids": {"type": "int32", "shape": [2]}, "label": {"type": "int32"}}
    good = write(tmp_path / "good", schema, [packed([1, 2])], [{"label": 0}])
    bad = write(tmp_path / "bad", schema, [blob], [{"label": label}])
    with pytest.raises(ValueError, match=f"bad is damaged: .*{message}"):
        next(iter(tfs.make_loader(tfs.MindRecordDataset([good, bad]), 2, train=False)))


def test_a_column_of_an_old_type_can_be_left_out(tmp_path):
    schema = {"old": {"type": "number"}, "label": {"type": "int32"}}
    path = write(tmp_path / "f", schema, [bytes(4)], [{"old": 1, "label": 2}], version="2.0")
    with pytest.raises(ValueError, match=r"'old'.*'number'.*leave it out"):
        tfs.MindRecordDataset(path)
    assert tfs.MindRecordDataset(path, ["label"])[0] == {"label": 2}


def test_a_pickle_holds_no_records_and_notices_a_changed_file(parts):
    saved = pickle.dumps(tfs.MindRecordDataset(parts[0]))
    assert len(saved) < 5000
    assert pickle.loads(saved)[47]["note"] == tfs.MindRecordDataset(parts[0])[47]["note"]
    os.truncate(parts[2], 20000)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        pickle.loads(saved)[47]


def test_a_pickle_notices_another_file_of_the_same_size_and_time(parts):
    dataset = tfs.MindRecordDataset(parts[0])
    Path(shutil.copy2(parts[2], parts[2].with_name("new"))).replace(parts[2])
    with pytest.raises(ValueError, match="has changed since it was opened"):
        pickle.loads(pickle.dumps(dataset))[47]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(method, set_ids):
    dataset = tfs.MindRecordDataset(FIXTURES / "c_multi/part.mindrecord0", ["image", "id"])
    loader = tfs.make_loader(dataset, 5, train=False, num_workers=1, multiprocessing_context=method)
    batches = list(loader)
    assert [n for batch in batches for n in batch["id"].tolist()] == set_ids
    assert [b["image"] for b in batches] == [b["image"] for b in DataLoader(dataset, 5)]


def test_a_missing_msgpack_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(ImportError, match=r"torchfedshard\[mindrecord\]"):
        tfs.MindRecordDataset(TYPES)


def test_thousands_of_files_and_clients_under_a_limit_of_256_open_files(tmp_path):
    schema = {"b": {"type": "bytes"}}
    for number in range(2000):
        write(tmp_path / f"{number}.mindrecord", schema, [b"%d" % number], header_size=1024)
    job = [sys.executable, Path(__file__).parent / "jobs" / "few_open_files.py", tmp_path, "2000"]
    result = subprocess.run(job, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_fuzzed_files_are_read_or_refused_without_torch(tmp_path):
    job = [sys.executable, Path(__file__).parent / "jobs" / "fuzz_mindrecord.py", tmp_path, "1500"]
    result = subprocess.run(job, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["read"] > 150
    assert outcomes["refused"] > 500
