"""Each refusal names the file or the argument."""

import gzip
import os
import sys
import tarfile
import tracemalloc

import numpy as np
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
    ("second", "message"),
    [
        ({"a": [1], "b": [1.5]}, r"'b' is int64 in .*0\.parquet, but double in .*1\.parquet"),
        ({"a": [1]}, r"1\.parquet has no column 'b'"),
        ({"a": [1], "b": [1], "c": [1]}, r"0\.parquet has no column 'c'"),
    ],
)
def test_parquet_schemas_are_compared_at_once(folder, second, message):
    pq.write_table(pa.table({"a": [0], "b": [0]}), folder / "0.parquet")
    pq.write_table(pa.table(second), folder / "1.parquet")
    with pytest.raises(ValueError, match=message):
        tfs.FileDataset(folder)
    assert list(tfs.FileDataset(folder, columns="a")) == [{"a": 0}, {"a": 1}]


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
    for module in ("parquet", "records"):
        monkeypatch.setattr(f"torchfedshard._formats.files.{module}.MAX_BLOCK_BYTES", 1 << 20)
    zeros = np.zeros(200_000, np.int64)  # They take a few bytes in the file.
    pq.write_table(pa.table({"wide": zeros, "narrow": zeros > 0}), folder / "a.parquet")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**21))
    for name in ("a.parquet", "a.jsonl.gz"):
        with pytest.raises(ValueError, match=f"{name} has over 1 MiB, which is the limit"):
            tfs.FileDataset(folder / name)
    assert not tfs.FileDataset(folder / "a.parquet", columns="narrow")[0]["narrow"]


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
