"""What the samples of each format hold, beside the readers of the libraries that write them."""

import datetime
import gzip
import json
import lzma
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchfedshard as tfs

ROWS = [
    {
        "n": n,
        "x": n / 4,
        "flag": n % 2 == 0,
        "text": "é" * n,
        "maybe": None if n % 3 == 0 else "yes",
        "pair": [n, n + 1],
        "ragged": list(range(n % 4)),
        "holes": [1, None] if n == 5 else [1, 2],
        "grid": [[n, 1], [2] * (1 if n == 6 else 2)],
        "words": ["a", "b"][: n % 3],
        "meta": None if n == 2 else {"id": n, "box": [0.5, n + 0.5]},
    }
    for n in range(10)
]


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tfs.FileDataset):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_values_and_their_types(folder, name):
    data = tfs.FileDataset(write_rows(folder / name, ROWS))
    assert plain(data) == ROWS
    assert data.columns == tuple(ROWS[0])
    assert plain(data[-1]) == ROWS[-1]
    # A row's types do not depend on the odd rows in its block.
    for column in ("pair", "ragged"):
        assert {data[row][column].dtype for row in range(10)} == {torch.int64}
    for column in ("holes", "grid", "words"):
        assert {type(data[row][column]) for row in range(10)} == {list}
    assert data[3]["meta"]["box"].dtype == torch.float64
    with pytest.raises(TypeError):
        data[1]["pair"] + [7]
    data[1]["pair"][:] = data[1]["ragged"][:] = -1
    assert plain(data[1]) == ROWS[1]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
@pytest.mark.parametrize("columns", [["pair", "text", "n", "x", "flag"], ["meta", "grid"]])
def test_batches_are_those_of_a_stock_loader(folder, name, columns):
    rows = [row for row in ROWS if row["n"] not in (2, 6)] * 3
    data = tfs.FileDataset(write_rows(folder / name, rows), columns=columns)
    order = np.random.default_rng(0).permutation(len(rows)).reshape(-1, 6).tolist()
    stock = DataLoader(data, batch_sampler=order)
    for ours, expected in zip(tfs.ShardLoader(data, batch_sampler=order), stock, strict=True):
        assert list(ours) == columns
        assert ours.pop("text", None) == expected.pop("text", None)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_rows_of_another_length_in_each_block_are_ragged(folder):
    data = tfs.FileDataset(write_rows(folder / "a.parquet", [{"a": [1]}] * 4 + [{"a": [1, 2]}] * 4))
    assert [batch["a"].shape[1] for batch in tfs.ShardLoader(data, 4, train=False)] == [1, 2]
    with pytest.raises(ValueError, match="ragged"):
        list(tfs.ShardLoader(data, 8))


def test_parquet_keeps_its_types(folder):
    day = datetime.date(2020, 1, 2)
    columns = {
        "small": pa.array([[1, 2]], pa.list_(pa.uint8(), 2)),
        "single": pa.array([0.5], pa.float32()),
        "bytes": [b"\xff"],
        "day": [day],
        "a.b": [2**63 - 1],
        "a": [{"b": 1}],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2), np.int16)),
    }
    pq.write_table(pa.table(columns), folder / "a.parquet")
    sample = tfs.FileDataset(folder)[0]
    assert plain(list(sample.values())) == [[1, 2], 0.5, b"\xff", day, 2**63 - 1, {"b": 1}, [1, 1]]
    dtypes = [sample[name].dtype for name in ("small", "single", "tensor")]
    assert dtypes == [torch.uint8, np.float32, torch.int16]
    assert plain(tfs.FileDataset(folder, columns="a.b")) == [{"a.b": 2**63 - 1}]


def test_files_of_pandas_and_polars_read_as_with_their_readers(folder):
    rows = [{key: row[key] for key in ("n", "x", "flag", "text", "ragged")} for row in ROWS]
    frame = pd.DataFrame(rows).astype({"text": "category"})
    frame.to_parquet(folder / "pandas.parquet")
    frame.to_json(folder / "pandas.jsonl.gz", orient="records", lines=True)
    pl.DataFrame(rows).write_parquet(folder / "polars.parquet", row_group_size=3)
    pl.DataFrame(rows).write_ndjson(folder / "polars.ndjson")
    expected = {
        "pandas.parquet": pd.read_parquet(folder / "pandas.parquet").to_dict("records"),
        "pandas.jsonl.gz": pd.read_json(folder / "pandas.jsonl.gz", lines=True).to_dict("records"),
        "polars.parquet": pl.read_parquet(folder / "polars.parquet").to_dicts(),
        "polars.ndjson": pl.read_ndjson(folder / "polars.ndjson").to_dicts(),
    }
    for name, theirs in expected.items():
        assert plain(tfs.FileDataset(folder / name)) == plain(theirs) == rows
    assert plain(tfs.FileDataset(folder / "*.parquet")) == rows * 2  # Their Arrow types differ.


def test_sparks_layout_reads_as_with_arrow(folder):
    root = folder / "year=1999/train.parquet"
    table = pa.table({"n": range(4), "month": [1, 1, 12, None], "land": ["a/b", "7", "7", "7"]})
    pq.write_to_dataset(table, root, partition_cols=["month", "land"])
    (root / "_temporary").mkdir()
    for name in ("_SUCCESS", ".part-0.parquet.crc", "_temporary/part-0.parquet"):
        (root / name).touch()
    expected = ds.dataset(root, partitioning="hive").to_table().to_pylist()
    assert len(expected) == 4
    for files in (root, f"{root}/", root / "**/*.parquet", root.parent / "*.parquet", root / "**"):
        assert plain(tfs.FileDataset(files)) == expected
    assert tfs.labels_of(tfs.FileDataset(root, columns="n"), "land").tolist() == [
        row["land"] for row in expected
    ]
    assert tfs.FileDataset(root, columns="land")[0] == {"land": expected[0]["land"]}

    (folder / "json/month=03").mkdir(parents=True)
    (folder / "json/month=03/part-00000.json").write_text('{"n": 1}\n')
    assert list(tfs.FileDataset(folder / "json")) == [{"n": 1, "month": 3}]


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz"])
def test_files_of_webdataset_read_as_with_its_reader(folder, name):
    with webdataset.TarWriter(str(folder / name)) as writer:
        for n, key in enumerate(["a", "v1.2/b", "ü" * 120]):
            writer.write({"__key__": key, "cls": n, "seg.PNG": b"\0" * 512 * n, "json": {"n": n}})
    expected = list(webdataset.WebDataset(str(folder / name), shardshuffle=False))
    for sample in expected:
        del sample["__url__"], sample["__local_path__"]
    assert list(tfs.FileDataset(folder)) == expected
    assert len(expected) == 3


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.lz4"])
def test_only_an_uncompressed_file_has_several_blocks(folder, write, ending):
    data = tfs.FileDataset(write(folder / f"a.{ending}", range(5_000), width=1))
    assert data.blocks.tolist() == ([4_096, 904] if ending == "jsonl" else [5_000])
    assert [data[row]["id"] for row in (0, 4_095, 4_096, -1)] == [0, 4_095, 4_096, 4_999]


def test_long_rows_end_a_block_early(folder, write_tar):
    write_tar(folder / "a.tar", [(f"{n}.bin", bytes([n]) * (6 << 20)) for n in range(3)])
    assert tfs.FileDataset(folder).blocks.tolist() == [2, 1]


@pytest.mark.parametrize("place", ["local", "compressed", "remote"])
def test_json_lines_end_at_line_feeds_only(folder, web, place):
    text = '\ufeff{"a": "x\u2028y\x85z"}\r\n\n \t\r\n{"a":\r2}\n\ufeff{"a": NaN}\n{"a": "\\n"}'
    if place == "compressed":  # In two members, as `cat` joins them.
        halves = map(gzip.compress, (text[:9].encode(), text[9:].encode()))
        (folder / "a.jsonl.gz").write_bytes(b"".join(halves))
    else:
        (folder / "a.jsonl").write_bytes(text.encode())
    data = tfs.FileDataset(web.urls() if place == "remote" else folder)
    assert [str(row["a"]) for row in data] == ["x\u2028y\x85z", "2", "nan", "\n"]


def test_json_rows_may_differ(folder):
    rows = [{"a": None}] * 4_096 + [{"a": "2020-01-01", "extra": [1, 2**64]}, {"a": [1, "b", True]}]
    path = write_rows(folder / "a.jsonl", rows)
    assert plain(tfs.FileDataset(path)) == [{"extra": None} | row for row in rows]
    assert [tfs.FileDataset(path, columns="extra")[row] for row in (0, -2)] == [
        {"extra": None},
        {"extra": [1, 2**64]},
    ]


@pytest.mark.parametrize("ending", ["json", "json.gz", "jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_json_array_has_a_row_for_each_item(folder, web, ending, indent, is_remote):
    rows = [{"n": n, "text": '],"{é\\' * (n % 200), "ids": [n, 1]} for n in range(4_500)]
    text = "\ufeff\n" + json.dumps(rows, indent=indent, ensure_ascii=False) + "\r\n"
    with pa.output_stream(folder / f"a.{ending}") as stream:
        stream.write(text.encode())
    data = tfs.FileDataset(web.urls() if is_remote else folder)
    assert [plain(data[row]) for row in range(0, 4_500, 7)] == rows[::7]
    assert data.blocks.tolist() == ([4_500] if ending == "json.gz" else [4_096, 404])


def test_other_layouts_of_json(folder):
    rows = [{"n": 1, "ids": [1]}, {"n": 2, "ids": [2]}]
    (folder / "a.json").write_text("".join(json.dumps(row, indent=1) + "\n" for row in rows))
    (folder / "b.json").write_text(" [ ] ")
    (folder / "c.json").write_text(json.dumps(rows[:1]))
    (folder / "d.json").write_text(json.dumps(rows[1]))  # Spark's last part may have one row.
    assert plain(tfs.FileDataset(folder)) == rows * 2
    assert plain(tfs.FileDataset(folder / "c.json")) == rows[:1]


def test_half_an_emoji_is_read_as_json_wrote_it(folder):
    rows = [{"text": "cut \ud83d", "ids": [1]}, {"text": "\ude00 \U0001f600", "ids": [2]}]
    (folder / "a.json").write_text(json.dumps(rows))
    write_rows(folder / "b.jsonl", rows)
    assert plain(tfs.FileDataset(folder)) == rows * 2


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
@pytest.mark.parametrize("content", ["plain", "gzip", "padded gzip", "xz"])
def test_a_tar_file_is_unpacked_whatever_its_name_says(folder, write, tmp_path, name, content):
    archive = write(tmp_path / "plain.tar", range(5)).read_bytes()
    packed = {"plain": archive, "xz": lzma.compress(archive)}.get(content) or gzip.compress(archive)
    (folder / name).write_bytes(packed + bytes(700 * (content == "padded gzip")))
    (batch,) = tfs.ShardLoader(tfs.FileDataset(folder), 5, train=False)
    assert batch["id"] == [b"0", b"1", b"2", b"3", b"4"]


def test_json_lines_in_gzip_may_be_padded_with_zeros(folder):
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n') + bytes(700))
    assert list(tfs.FileDataset(folder)) == [{"n": 1}]


def test_shards_of_webdatasets_writer_are_named_with_braces(folder):
    with webdataset.ShardWriter(f"{folder}/s-%03d.tar", 2, compress=True, verbose=0) as writer:
        for n in range(7):
            writer.write({"__key__": str(n), "cls": n} | ({"txt": "a cat"} if n % 2 else {}))
    (batch,) = tfs.ShardLoader(tfs.FileDataset(f"{folder}/s-{{001..002}}.tar"), 9, train=False)
    assert batch == {
        "__key__": ["2", "3", "4", "5"],
        "cls": [b"2", b"3", b"4", b"5"],
        "txt": [None, b"a cat", None, b"a cat"],
    }
    with pytest.raises(FileNotFoundError, match=r"s-004\.tar"):
        tfs.FileDataset(f"{folder}/s-{{001..004}}.tar")
    for name in ("{a,b}.tar", "{.tar"):
        assert len(tfs.FileDataset(shutil.copy(folder / "s-000.tar", folder / name))) == 2


def test_shards_whose_schemas_differ_read_as_with_arrow(folder):
    def tags(kind):
        return pa.array([[("k", "v")]], pa.map_(kind, kind))

    tables = [
        pa.table({"n": pa.array([1], pa.int32()), "tags": tags(pa.string()), "s": [{"a": 1}]}),
        pa.table({"s": [{"b": "x", "a": 2}], "n": [2**40], "tags": tags(pa.large_string())}),
        pa.Table.from_pandas(pd.DataFrame({"n": [3, 4, 5]}, index=[7, 2, 9])),
        pa.table({}),
    ]
    for number, table in enumerate(tables):
        pq.write_table(table, folder / f"{number}.parquet")
    expected = pa.concat_tables(tables, promote_options="permissive").to_pylist()
    assert plain(tfs.FileDataset(folder)) == expected
    assert {batch["n"].dtype for batch in tfs.ShardLoader(tfs.FileDataset(folder), 1)} == {
        torch.int64
    }


def test_hive_files_in_a_list_keep_their_folders_columns(folder, monkeypatch):
    root = folder / "run=7"
    table = pa.table({"n": range(3), "month": [1, 12, None], "land": ["a/b", "7", "7"]})
    pq.write_to_dataset(table, root / "t", partition_cols=["month", "land"])
    monkeypatch.chdir(root)
    paths = sorted(map(str, Path("t").rglob("*.parquet")))
    expected = ds.dataset(paths, partitioning="hive").to_table().to_pylist()
    assert plain(tfs.FileDataset(paths)) == expected
    assert plain(tfs.FileDataset(["t/month=1", "t/month=12/*/*.parquet"])) == expected[:2]

    # The state of such a list does not depend on those folders, so it loads after a move.
    loader = tfs.ShardLoader(tfs.FileDataset(paths), 1)
    next(iter(loader))
    moved = tfs.ShardLoader(tfs.FileDataset([root / path for path in paths]), 1)
    moved.load_state_dict(loader.state_dict())
    assert len(list(moved)) == 2


def test_a_parquet_column_may_be_null_in_one_file(folder):
    rows = [{"a": None, "b": []}, {"b": [1], "a": "text"}]
    for number, row in enumerate(rows):
        write_rows(folder / f"{number}.parquet", [row])
    assert plain(tfs.FileDataset(folder)) == rows


def test_tar_keys(folder, write_tar):
    harmful = pickle.dumps(SystemExit())
    first = [("./v1.2/a.b.c", b"1"), ("./v1.2/._a.b.c", b""), ("./v1.2/a.pyd", harmful)]
    write_tar(folder / "0.tar", [*first, ("README", b""), ("../k.x", b"2")])
    write_tar(folder / "1.tar", [("../k.y", b"3")])
    with tarfile.open(folder / "1.tar", "a") as archive:
        archive.add(folder, "folder.d", recursive=False)
    missing = dict.fromkeys(["b.c", "pyd", "x", "y"])
    assert list(tfs.FileDataset(folder)) == [
        missing | {"__key__": "./v1.2/a", "b.c": b"1", "pyd": harmful},
        missing | {"__key__": "../k", "x": b"2"},
        missing | {"__key__": "../k", "y": b"3"},
    ]
    assert [row["y"] for row in tfs.FileDataset(folder, columns="y")] == [None, None, b"3"]
    assert {path.name for path in folder.parent.iterdir()} == {"cache", "data"}


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "jsonl.gz", "tar"])
def test_which_files_and_in_what_order(folder, write, ending):
    paths = {name: folder / f"{name}.{ending}" for name in ("a[1]", "b", "c/d", "../elsewhere/e")}
    for number, path in enumerate(paths.values()):
        write(path, [number])
    write(folder / f"c/empty.{ending}", []) if ending != "parquet" else None
    (folder / "link").symlink_to(folder.parent / "elsewhere")
    (folder / "README.md").touch()

    def ids(files):
        return [int(row["id"]) for row in tfs.FileDataset(files)]

    assert ids(folder) == ids(f"file://{folder}") == [0, 1, 2, 3]
    assert ids(folder / f"*/*.{ending}") == [2, 3]
    assert ids([folder / "c", paths["b"], str(paths["a[1]"]), paths["b"]]) == [2, 1, 0, 1]


def test_parquet_without_rows(folder, write):
    table = pq.read_table(write(folder / "b.parquet", range(3)))
    pq.write_table(table[:0], folder / "a.parquet")
    assert [row["id"] for row in tfs.FileDataset(folder)] == [0, 1, 2]
    assert len(tfs.FileDataset(folder / "a.parquet")) == 0


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_labels(folder, name):
    path = write_rows(folder / name, [row | {"label": -row["n"]} for row in ROWS])
    data = tfs.FileDataset(path)
    assert tfs.labels_of(data).tolist() == [-n for n in range(10)]
    nested = ConcatDataset([Subset(data, [9, 0, 5]), tfs.FileDataset(path, columns="x")])
    for column in ("n", "x", "text", "pair"):
        expected = [ROWS[row][column] for row in [9, 0, 5, *range(10)]]
        assert tfs.labels_of(nested, column).tolist() == expected
