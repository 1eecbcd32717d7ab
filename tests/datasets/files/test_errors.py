"""Each refusal names the file or the argument."""

import gzip
import json
import os
import sys
import tarfile
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torchfedshard as tfs

ENDINGS = ["parquet", "jsonl", "jsonl.gz", "jsonl.zst", "tar", "tar.gz"]


@pytest.mark.parametrize(
    ("files", "options", "error", "message"),
    [
        ("gone.parquet", {}, FileNotFoundError, "gone.parquet"),
        (["a.parquet", "gone"], {}, FileNotFoundError, "gone"),
        ("*.tar", {}, ValueError, r"files has '\*.tar', which matches no"),
        ("empty", {}, ValueError, "files has 'empty', which matches no"),
        ("[ab].*", {}, ValueError, "a.parquet is Parquet, and .*b.jsonl is JSON Lines"),
        (".", {}, ValueError, "c.csv does not end in .parquet"),
        ("pipe.jsonl", {}, ValueError, "pipe.jsonl is a stream"),
        ([], {}, ValueError, "files is empty"),
        ("", {}, ValueError, "files has an empty name"),
        (3, {}, TypeError, "files must be a path"),
        ({"a.parquet"}, {}, TypeError, "files is a set"),
        ({"train": "a.parquet"}, {}, TypeError, "files is a dict"),
        ("a.parquet", {"columns": ["di"]}, ValueError, "columns has 'di'.* 'id', 'noise'"),
        ("b.jsonl", {"columns": ["di"]}, ValueError, "columns has 'di'.* 'id', 'noise'"),
        ("a.parquet", {"columns": []}, ValueError, "columns is empty"),
        ("a.parquet", {"columns": [0]}, TypeError, "columns must be names"),
        ("a.parquet", {"storage_options": "x"}, TypeError, "storage_options must be a dict"),
        ("a.parquet", {"storage_options": {"key": "x"}}, ValueError, "storage_options .* local"),
        ("b.jsonl", {"cache_dir": "c.csv"}, OSError, "b.jsonl.* pass a cache_dir"),
    ],
)
def test_arguments(folder, write, monkeypatch, files, options, error, message):
    monkeypatch.chdir(folder)
    write(folder / "a.parquet", [0]), write(folder / "b.jsonl", [1])
    (folder / "c.csv").touch(), (folder / "empty").mkdir(), os.mkfifo("pipe.jsonl")
    with pytest.raises(error, match=message):
        tfs.FileDataset(files, **options)


def test_indices(folder, write):
    data = tfs.FileDataset(write(folder / "a.parquet", range(3)))
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"index {index} is outside"):
            data[index]
    with pytest.raises(TypeError, match="index must be an integer"):
        data[:2]
    batches = iter(tfs.ShardLoader(data, batch_sampler=[[0], [7]]))
    assert next(batches)["id"] == 0
    with pytest.raises(IndexError, match="index 7 is outside"):
        next(batches)


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=r"torchfedshard\[files\]"):
        tfs.FileDataset("a.parquet")


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_cut_file(folder, write, ending):
    path = write(folder / f"cut.{ending}", range(20))
    content = path.read_bytes()
    for size in [5, len(content) // 2 + 1, *([0, 4_096, 4_100] if ending == "tar" else [])]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=f"cut.{ending} is (truncated|not one JSON)"):
            tfs.FileDataset(path)


@pytest.mark.parametrize("ending", ENDINGS)
def test_damage_anywhere_is_named_or_loses_no_row(folder, write, ending):
    path = write(folder / f"bad.{ending}", range(6), group=3)
    content, rng, outcomes = path.read_bytes(), np.random.default_rng(0), []
    # Not in a footer, where some damage to the size statistics makes pyarrow abort.
    size = len(content) - (pq.read_metadata(path).serialized_size + 8 if ending == "parquet" else 0)
    for attempt in range(60):
        damaged = bytearray(content)
        damaged[rng.integers(size)] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        os.utime(path, (attempt, attempt))
        try:
            outcomes.append(len(list(tfs.FileDataset(path))))
        except ValueError as error:
            outcomes.append("named" if path.name in str(error) else error)
    assert set(outcomes) - {6} == {"named"}


def test_parquets_own_checksums_are_checked(folder):
    path, options = folder / "a.parquet", {"compression": None, "write_statistics": False}
    pq.write_table(pa.table({"a": ["right"]}), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(ValueError, match=r"a\.parquet is truncated or damaged"):
        tfs.FileDataset(path)[0]


@pytest.mark.parametrize("line", [b'{"a": 1', b"[1]", b'{"a": "\xe9"}', b"{} {}", b"[" * 9_999])
def test_a_broken_line(folder, line):
    (folder / "a.jsonl").write_bytes(b"{}\n\n" + line + b"\n{}\n")
    with pytest.raises(ValueError, match=r"line 3 of .*a\.jsonl is not one JSON object"):
        tfs.FileDataset(folder)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([1], ["x"], r"'b' is int64 in .*0\.parquet, but large_string in .*1\.parquet"),
        ([0.5], [2**53 + 1], r"'b' has floats, and in .*1\.parquet also an integer"),
        ([{"c": [-(2**53) - 1]}], [{"c": [0.5]}], r"'b\.c' has floats, and in .*0\.parquet"),
    ],
)
def test_parquet_schemas_are_compared_at_once(folder, first, second, message):
    pq.write_table(pa.table({"a": [0], "b": first}), folder / "0.parquet")
    pq.write_table(pa.table({"a": [1], "b": second}), folder / "1.parquet")
    with pytest.raises(ValueError, match=message):
        tfs.FileDataset(folder)
    assert list(tfs.FileDataset(folder, columns="a")) == [{"a": 0}, {"a": 1}]


def test_an_integer_that_a_float_would_round_is_refused(folder):
    (folder / "0.jsonl").write_text(f'{{"a": 0.5, "b": 0.5}}\n{{"a": 1, "b": {10**18}}}')
    (folder / "1.jsonl").write_text(f'{{"a": {2**53 + 1}}}')
    with pytest.raises(ValueError, match=r"'a' has floats, and in .*1\.jsonl also an integer"):
        tfs.FileDataset(folder)
    assert tfs.FileDataset(folder, columns="b")[1] == {"b": 1e18}

    pq.write_table(pa.table({"a": [0.5]}), folder / "0.parquet")
    pq.write_table(pa.table({"a": [2**53 + 1]}), folder / "1.parquet", write_statistics=False)
    with pytest.raises(ValueError, match=r"'a' is int64 in .*1\.parquet, and does not fit double"):
        list(tfs.FileDataset(folder / "*.parquet"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "data": [{"a": 1}, {"a": 2}]}', "one JSON object.* under 'data'"),
        ('{\n "data": [{"a": 1}]\n}', "one JSON object.* under 'data'"),
        (pd.DataFrame({"a": [1, 2]}).to_json(), "one JSON object.* under 'a'"),
        ('[{"a": 1},\n{"a": 2}', "truncated or not JSON in line 2: .* end is missing"),
        ('[{"a": 1},\n{"a": "b', "truncated or not JSON in line 2: Unterminated string"),
        ('[{"a": 1},\n]', "line 2: a comma follows the array's last item"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows the array"),
        ('[{"a": 1},\n"b"]', "line 2 of .* it is a str"),
        ('```json\n{"a": 1}\n```', "line 1 of .* it starts with b'```json'"),
        ('{"a": 1}\r{"a": 2}', "lines end in a carriage return"),
        ("[" * 99_999, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_json_file_that_is_not_rows(folder, text, message):
    (folder / "a.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        tfs.FileDataset(folder)


def test_a_dataset_without_a_byte_warns(folder):
    (folder / "a.jsonl").touch()
    with pytest.warns(UserWarning, match=r"a\.jsonl has no bytes"):
        assert len(tfs.FileDataset(folder)) == 0


def test_statistics_that_hide_a_null(folder):
    path = folder / "a.parquet"
    pq.write_table(pa.table({"a": [None] * 21 + [1]}), path)
    null_count = b"\x16\x2a"  # The next field of the statistics is an integer: 21, doubled.
    assert path.read_bytes().count(null_count) in (1, 2)
    path.write_bytes(path.read_bytes().replace(null_count, b"\x16\x00"))
    with pytest.raises(ValueError, match=r"a\.parquet .* 'a' has nulls, although its statistics"):
        tfs.FileDataset(path)[0]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_of_statistics_is_not_trained_on(folder, write, indent):
    write(folder / "rows.jsonl.gz", range(3))
    (folder / "stats.json").write_text(json.dumps({"id": 3, "num_rows": 3}, indent=indent))
    with pytest.raises(ValueError, match=r"stats\.json is one .*'num_rows'.* '\*\.jsonl\.gz'"):
        tfs.FileDataset(folder)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], "train*"),
        (["Train/a", "Train/b", "val/a"], "Train*"),
        (["data/en_dev1", "data/en_training1"], "data/en_training*"),
        (["constraints/test", "constraints/train"], "constraints/train*"),
        (["split=test/a", "split=train/a"], "split=train*"),
        (["corpus", "test"], "test*"),
    ],
)
def test_the_splits_of_a_folder_are_not_mixed(folder, write, names, pattern):
    paths = [write(folder / f"{name}.parquet", [at]) for at, name in enumerate(names)]
    for files in (folder, folder / "**/*.parquet"):
        with pytest.raises(ValueError, match="holds several splits") as caught:
            tfs.FileDataset(files)
        assert f"{names[0]}.parquet" in str(caught.value)
        assert repr(f"{folder}/{pattern}") in str(caught.value)
    assert 0 < len(tfs.FileDataset(f"{folder}/{pattern}")) < len(names)
    assert len(tfs.FileDataset(paths)) == len(names)


@pytest.mark.parametrize("names", [["train", "extra"], ["latest", "devices"], ["dev/test", "test"]])
def test_names_that_only_resemble_several_splits(folder, write, names):
    for name in names:
        write(folder / f"{name}.parquet", [0])
    assert len(tfs.FileDataset(folder)) == 2


@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "day=1"),
        ("Iceberg", "metadata/00000-1f2e.metadata.json", "data/day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
    ],
)
def test_a_table_with_a_log_is_read_only_from_a_list(folder, write, kind, log, data):
    live = write(folder / data / "new.parquet", [1])
    write(folder / data / "old.parquet", [0, 1])
    (folder / log).parent.mkdir()
    (folder / log).write_text("{}")
    for files in (folder, folder / "**/*.parquet", folder / data, folder.parent):
        with pytest.raises(ValueError, match=f"{kind} table at {folder}.* list of the live files"):
            tfs.FileDataset(files)
    assert [row["id"] for row in tfs.FileDataset([live])] == [1]


def test_a_folder_from_save_to_disk(folder):
    rows = datasets.Dataset.from_dict({"a": [1]})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(folder)
    for files in (folder, folder / "train"):
        with pytest.raises(ValueError, match=r"save_to_disk .* datasets\.load_from_disk"):
            tfs.FileDataset(files)


def test_keys_that_differ_in_every_row(folder):
    rows = [{f"id{n}": n, "counts": {f"word{n}": 1}} for n in range(10_001)]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(ValueError, match=r"10,002 different keys.* columns=\[...\]"):
        tfs.FileDataset(folder)
    batch = next(iter(tfs.ShardLoader(tfs.FileDataset(folder, columns="counts"), 2, train=False)))
    assert batch == {"counts": [{"word0": 1}, {"word1": 1}]}


@pytest.mark.parametrize("names", [["a.x", "b.x", "a.y"], ["a.x", "a.X"], ["a.__key__"]])
def test_scattered_or_repeated_members(folder, write_tar, names):
    write_tar(folder / "s.tar", [(name, b"") for name in names])
    with pytest.raises(ValueError, match=r"members of 'a' in .*s\.tar lie apart, or one comes"):
        tfs.FileDataset(folder)


def test_tar_files_that_would_lose_samples(folder, write):
    path = write(folder / "a.tar", [0])
    content = path.read_bytes()
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("1.id")
        link.type, link.linkname = tarfile.LNKTYPE, "0.id"
        archive.addfile(link)
    with pytest.raises(ValueError, match=r"'1\.id' in .*a\.tar is a link"):
        tfs.FileDataset(path)
    path.write_bytes(content * 2)
    with pytest.raises(ValueError, match=r"a\.tar is .* several archives"):
        tfs.FileDataset(path)


def test_a_line_past_the_limit(folder):
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"1" * 2**20) * 4_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"line 1 of .*a\.jsonl\.gz has over 64 MiB"):
            tfs.FileDataset(folder)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_a_member_past_the_limit(folder):
    member = tarfile.TarInfo("a.mp4")
    member.size = 2**30 + 1
    (folder / "a.tar").write_bytes(member.tobuf())
    with pytest.raises(ValueError, match=r"'a\.mp4' in .*a\.tar has over 1,024 MiB"):
        tfs.FileDataset(folder)


def test_a_block_past_the_limit(folder, monkeypatch):
    monkeypatch.setattr("torchfedshard._formats.files.limits.MAX_BLOCK_BYTES", 1 << 20)
    zeros = np.zeros(200_000, np.int64)  # They take a few bytes in the file.
    pq.write_table(pa.table({"wide": zeros, "narrow": zeros > 0}), folder / "a.parquet")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**21))
    for name in ("a.parquet", "a.jsonl.gz"):
        with pytest.raises(ValueError, match=f"{name} has over 1 MiB, which is the limit"):
            tfs.FileDataset(folder / name)
    assert not tfs.FileDataset(folder / "a.parquet", columns="narrow")[0]["narrow"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_repeated_text_counts_as_what_it_takes_in_memory(folder, monkeypatch, is_nested):
    monkeypatch.setattr("torchfedshard._formats.files.limits.MAX_BLOCK_BYTES", 4 << 20)
    prompt = [{"content": "p" * 400}] if is_nested else "p" * 400
    table = pa.table({"a": [prompt] * 50_000})  # That is 20 MB of text.
    pq.write_table(table, folder / "dictionary.parquet")
    data, before = tfs.FileDataset(folder), pa.total_allocated_bytes()
    assert next(iter(tfs.ShardLoader(data, 2))) == {"a": [prompt] * 2}
    assert pa.total_allocated_bytes() - before < 4 << 20

    encoding = {"a.list.element.content" if is_nested else "a": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, folder / "delta.parquet", use_dictionary=False, column_encoding=encoding)
    with pytest.raises(ValueError, match=r"row group of .*delta\.parquet has over 4 MiB"):
        tfs.FileDataset(folder / "delta.parquet")[0]


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "jsonl.gz", "tar"])
def test_a_file_that_changes_or_goes_during_the_job(folder, write, ending):
    paths = [write(folder / f"{name}.{ending}", range(10, 20)) for name in "ab"]
    data = tfs.FileDataset(paths)
    os.utime(write(paths[0], range(20, 30)), (1, 1))
    paths[1].unlink()
    with pytest.raises(ValueError, match=f"a.{ending} has changed"):
        data[0]
    with pytest.raises(OSError, match=f"cannot read .*b.{ending}"):
        data[10]
