"""Labels in archives of arrays, in lines of JSON, and spread over several files."""

import bz2
import json
import lzma
import pickle
import shutil
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io

import torchfedshard as tfs
from torchfedshard import read_labels
from torchfedshard._formats.labels import limits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.ndjson"])
def test_json_lines(tmp_path, name):
    rows = [{"text": "a\u2028b", "Label": 1}, {"Label": 0, "text": "c"}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (tmp_path / name).write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    assert read_labels(name).tolist() == [1, 0]
    assert read_labels(name, "text").tolist() == ["a\u2028b", "c"]


@pytest.mark.parametrize("samples", [[2, 0], [{"y": 2}, {"y": 0}], [[0, 0, 1], [1, 0, 0]]])
def test_a_json_list(tmp_path, samples):
    (tmp_path / "l.json").write_text(json.dumps(samples, indent=1))
    assert read_labels("l.json").tolist() == [2, 0]


def test_leaf_may_overstate_its_counts(tmp_path):
    data = {"a": {"x": ["to b", "o be"], "y": ["e", " "]}}
    leaf = {"users": ["a"], "num_samples": [100], "user_data": data}
    (tmp_path / "l.json").write_text(json.dumps(leaf))
    assert read_labels("l.json").tolist() == ["e", " "]


def test_npz(monkeypatch):
    np.savez_compressed("a.npz", x=np.zeros((2, 4, 4)), y=np.array([[3], [1]], "u1"))
    assert read_labels("a.npz").tolist() == [3, 1]
    np.savez("b.npz", y_train=[1, 2], y_test=[3], names=np.array(["a"], object))
    assert read_labels("b.npz", "y_test").tolist() == [3]
    for column, message in ((None, "among 'y_train', 'y_test'"), ("names", "pickled objects")):
        with pytest.raises(ValueError, match=message):
            read_labels("b.npz", column)
    with pytest.raises(ValueError, match="labels, not of samples"):
        read_labels("a.npz", "x")
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 100)
    with pytest.raises(ValueError, match="which is the limit"):
        read_labels("a.npz")


def test_mat(tmp_path):
    names = np.array(["cat", "sea lion"], object)
    scipy.io.savemat("a.mat", {"X": np.zeros((4, 4, 3, 2)), "y": [[10.0], [1.0]]})
    scipy.io.savemat("b.mat", {"labels": [7, 8], "cells": names, "chars": names.astype(str)})
    assert read_labels("a.mat").tolist() == [10, 1]
    assert read_labels("b.mat").tolist() == [7, 8]
    assert read_labels("b.mat", "cells").tolist() == read_labels("b.mat", 2).tolist() == [*names]
    (tmp_path / "a.mat").write_bytes((tmp_path / "a.mat").read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        read_labels("a.mat")


def test_feather_and_arrow_streams():
    table = pa.table({"id": [1, 2], "label": ["b", "a"], "hot": [[0, 1], [1, 0]]})
    pyarrow.feather.write_feather(table, "l.feather")
    with pa.ipc.new_stream("l.arrow", table.schema) as writer:
        writer.write_table(table)
    assert read_labels("l.feather").tolist() == read_labels("l.arrow").tolist() == ["b", "a"]
    assert read_labels("l.feather", "hot").tolist() == [1, 0]


@pytest.mark.parametrize("keys", [None, ["label"], ["site", "label"]])
def test_a_folder_of_parquet_parts_is_in_arrows_order(tmp_path, keys):
    rows = np.arange(60)
    table = pa.table({"id": rows, "label": rows % 12, "site": [f"a/{n % 2} b" for n in rows]})
    pq.write_to_dataset(table, "parts", keys, max_rows_per_file=4, row_group_size=4)
    (tmp_path / "parts" / "_SUCCESS").touch()
    (tmp_path / "parts" / ".part-0.parquet.crc").touch()
    expected = pyarrow.dataset.dataset("parts", partitioning="hive").to_table()
    for column in table.column_names:
        assert read_labels("parts", column).tolist() == expected[column].to_pylist()


def test_a_folder_of_several_splits_is_refused():
    for name in ("train-0", "train-1", "test-0"):
        pd.DataFrame({"label": [len(name), 0]}).to_parquet(f"{name}.parquet")
    with pytest.raises(ValueError, match="several splits, test and train; list the files"):
        read_labels(".")
    assert read_labels(["test-0.parquet", "train-1.parquet"]).tolist() == [6, 0, 7, 0]


def test_several_files_get_one_type(tmp_path):
    (tmp_path / "a.csv").write_text("label\n1\n2\n")
    (tmp_path / "b.csv").write_text("id;label\nx;007\n")
    assert read_labels(["a.csv", "a.csv"]).tolist() == [1, 2, 1, 2]
    assert read_labels(["a.csv", "b.csv"]).tolist() == ["1", "2", "007"]
    np.save("a.npy", [1])
    np.save("b.npy", ["1"])
    for files, message in (
        (["a.npy", "b.npy"], "mixes types"),
        (["a.npy", "a.csv"], "a.npy is NumPy and a.csv is text"),
        ([], "empty list"),
    ):
        with pytest.raises(ValueError, match=message):
            read_labels(files)


def test_mindrecord_files_that_are_no_set(tmp_path, repository):
    source = repository / "tests/datasets/mindrecord/a_census/eval.mindrecord"
    files = [shutil.copy(source, f"part.mindrecord{number}") for number in range(3)]
    one = read_labels(source, "income_labels").tolist()
    assert read_labels(files, "income_labels").tolist() == 3 * one
    assert read_labels(tmp_path, "income_labels").tolist() == 3 * one
    assert read_labels(files[:1], "income_labels").tolist() == one
    for read in (read_labels, tfs.MindRecordDataset):
        with pytest.raises(ValueError, match=r"mindrecord2'\] beside it would not be read"):
            read(files[0], "income_labels")


@pytest.mark.parametrize(
    ("name", "pack", "message"),
    [
        ("l.csv.xz", lzma.compress, "compressed with xz; unpack it"),
        ("l.csv.bz2", bz2.compress, "compressed with bzip2"),
        ("l.pkl", pickle.dumps, "a pickle, which is never loaded"),
        ("l.zip", None, "a zip archive"),
        ("l.xlsx", None, "an Excel workbook; save the labels as CSV"),
    ],
)
def test_another_format_is_named(tmp_path, name, pack, message):
    if pack:
        (tmp_path / name).write_bytes(pack(b"label\n1\n"))
    else:
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("l.csv", "label\n1\n")
    with pytest.raises(ValueError, match=message):
        read_labels(name)
