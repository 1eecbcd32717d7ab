import errno
import hashlib
import io
import os
import pickle
import stat
import struct
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard import Partition

LISTS = [[4, 0, 2], [], [1, 2**40, 3, 0]]
SHARDS = Partition.from_indices(LISTS, allow_overlap=True)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def saved(tmp_path):
    SHARDS.save(tmp_path / "shards")
    return tmp_path / "shards"


def rewrite(path, save=np.savez, **changes):
    with np.load(path) as archive:
        arrays = {name: a for name, a in (dict(archive) | changes).items() if a is not None}
    with path.open("wb") as file:
        save(file, **arrays)


def test_the_stored_version_1_file_opens_whole(repository):
    loaded = Partition.load(repository / "tests/stored/partition-v1.npz")
    assert [members.tolist() for members in loaded] == LISTS
    assert loaded.fingerprint == "e9649da1c253d32103916cf3027189e4"


@pytest.mark.parametrize("name", ["shards", "shards.npz", "a b.part", "é" * 120])
def test_one_file_is_written_at_exactly_the_path(tmp_path, name):
    SHARDS.save(str(tmp_path / name))
    assert len(os.listdir(tmp_path)) == 1
    assert Partition.load(tmp_path / name) == SHARDS


def test_a_loaded_partition_works_like_any_other(tmp_path):
    labels = np.arange(5000) % 7
    shards = tfs.partition.dirichlet(labels, 30, alpha=0.3)
    shards.save(tmp_path / "p")
    loaded = Partition.load(tmp_path / "p")
    assert loaded.skew(labels) == shards.skew(labels)
    assert loaded.split(0.2, labels=labels) == shards.split(0.2, labels=labels)
    assert pickle.loads(pickle.dumps(loaded)) == shards
    assert not loaded[0].flags.writeable


def test_a_partition_without_samples_round_trips(tmp_path):
    Partition.from_indices([[], []]).save(tmp_path / "p")
    assert Partition.load(tmp_path / "p").sizes.tolist() == [0, 0]


def test_numpy_alone_reads_and_checks_the_file(saved):
    with np.load(saved, allow_pickle=False) as archive:
        assert (archive["format"], archive["version"]) == ("torchfedshard-partition", 1)
        offsets, indices = archive["offsets"], archive["indices"]
        digest = hashlib.sha256(struct.pack("<Q", 3) + offsets.tobytes() + indices.tobytes())
        assert archive["fingerprint"] == digest.hexdigest()[:32]
    assert [members.tolist() for members in np.split(indices, offsets[1:-1])] == LISTS


def test_numpy_alone_writes_the_file(saved):
    rewrite(saved)
    assert Partition.load(saved) == SHARDS


def test_the_file_has_no_date(saved):
    with zipfile.ZipFile(saved) as archive:
        assert {entry.date_time for entry in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_every_cut_is_called_truncated(saved):
    whole = saved.read_bytes()
    for length in range(len(whole)):
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is truncated"):
            Partition.load(saved)


def test_every_changed_byte_of_an_array_is_called_damage(saved):
    whole = saved.read_bytes()
    with zipfile.ZipFile(saved) as archive:
        members = [archive.read(name) for name in archive.namelist()]
    for member in members:
        start = whole.index(member)
        for at in range(start, start + len(member)):
            saved.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
            with pytest.raises(ValueError, match="is damaged"):
                Partition.load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "indices": None}, "format version 2, newer.*upgrade"),
        ({"version": 0}, "damaged: its version is 0"),
        ({"indices": np.arange(7)}, "damaged: the indices do not match their checksum"),
        ({"indices": -np.arange(7)}, "damaged: an index is out of range"),
        ({"indices": np.zeros(7)}, "damaged: indices is not a 1-dimensional array"),
        ({"indices": np.array([{}] * 7)}, "damaged: indices is not"),
        ({"indices": None}, "damaged: indices is missing"),
        ({"offsets": np.array([0, 5, 3, 7])}, "damaged: the offsets"),
        ({"offsets": np.array([0, 3, 3, 8])}, "damaged: the offsets"),
        ({"format": None}, "not a partition file"),
        ({"save": np.savez_compressed}, "is compressed"),
    ],
)
def test_a_wrong_archive_says_what_is_wrong(saved, changes, message):
    rewrite(saved, **changes)
    with pytest.raises(ValueError, match=message):
        Partition.load(saved)


@pytest.mark.parametrize("content", [b'{"0": [1, 2]}', pickle.dumps(LISTS), b"\x93NUMPY"])
def test_another_kind_of_file_is_refused(saved, content):
    saved.write_bytes(content)
    with pytest.raises(ValueError, match="is not a partition file"):
        Partition.load(saved)


def claim_in_array_header(path):
    rewrite(path, indices=None)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<i8", "fortran_order": False, "shape": (2**28,)}
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("indices.npy", header.getvalue() + bytes(56))


def claim_in_table_of_contents(path):
    data = bytearray(path.read_bytes())
    struct.pack_into("<II", data, data.rindex(b"PK\x01\x02") + 20, 2**31, 2**31)
    path.write_bytes(data)


@pytest.mark.parametrize("claim", [claim_in_array_header, claim_in_table_of_contents])
def test_a_huge_size_is_refused_before_allocating(saved, claim):
    claim(saved)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged: indices claims 2,147,483,648 bytes"):
            Partition.load(saved)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch, step, failure):
    def fail(*_):
        raise failure

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(failure)):
        tfs.partition.iid(10, 2).save(saved)
    assert Partition.load(saved) == SHARDS
    assert list(saved.parent.iterdir()) == [saved]


@posix_only
def test_a_file_size_limit_names_cause_and_path(saved):
    resource, shards = pytest.importorskip("resource"), tfs.partition.iid(2**21, 2)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, before[1]))
    try:
        with pytest.raises(OSError, match="File too large") as caught:
            shards.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.filename == str(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert Partition.load(saved) == SHARDS


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
def test_a_late_failure_of_the_disk_names_cause_and_path(saved, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=os.strerror(code)) as caught:
        SHARDS.save(saved)
    assert caught.value.filename == str(saved)


def start_stalled_save(path):
    """Return a process that has written its draft, and renames it when its input closes."""
    script = """
import os, sys, torchfedshard
rename = os.replace
os.replace = lambda *paths: (print(flush=True), sys.stdin.read(), rename(*paths))
torchfedshard.partition.iid(10, 2).save(sys.argv[1])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writer = subprocess.Popen([sys.executable, "-c", script, path], **pipes)
    assert writer.stdout.readline()
    return writer


@posix_only
def test_killed_saves_leave_no_growing_litter_and_live_ones_are_left_alone(saved, tmp_path):
    with start_stalled_save(tmp_path / "slow") as slow:
        for name in ("shards", "other"):
            with start_stalled_save(tmp_path / name) as doomed:
                doomed.kill()
            assert len(list(tmp_path.glob(".*.tmp"))) == 2
        assert Partition.load(saved) == SHARDS
        SHARDS.save(saved)
        assert len(list(tmp_path.glob(".*.tmp"))) == 1
    assert slow.returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["shards", "slow"]


def test_drafts_of_other_machines_go_after_a_day_and_other_files_stay(saved, tmp_path):
    fresh, old = (tmp_path / f".torchfedshard-{digit * 16}-00000000.tmp" for digit in "01")
    notes = tmp_path / ".torchfedshard-notes.tmp"
    for path in (fresh, old, notes):
        path.touch()
    for path in (old, notes):
        os.utime(path, (0, 0))
    SHARDS.save(saved)
    assert set(tmp_path.iterdir()) == {saved, fresh, notes}


@posix_only
def test_many_writers_of_one_path_all_succeed(saved):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(SHARDS.save, [saved] * 100))
    assert Partition.load(saved) == SHARDS
    assert list(saved.parent.iterdir()) == [saved]


def test_errors_name_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        SHARDS.save(tmp_path / "missing" / "p")
    assert caught.value.filename == str(tmp_path / "missing" / "p")
    with pytest.raises(FileNotFoundError):
        Partition.load(tmp_path / "p")
    with pytest.raises(ValueError, match="is a folder"):
        Partition.load(tmp_path)
    with pytest.raises(TypeError, match="path must be a str or a Path, not 3"):
        SHARDS.save(3)


@posix_only
def test_saving_keeps_links_and_permissions(saved, tmp_path):
    saved.chmod(0o640)
    (tmp_path / "link").symlink_to(saved)
    other = tfs.partition.iid(10, 2)
    other.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert Partition.load(saved) == other
    assert stat.S_IMODE(saved.stat().st_mode) == 0o640


@posix_only
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe, copy = tmp_path / "pipe", tmp_path / "copy"
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: copy.write_bytes(pipe.read_bytes()), daemon=True)
    reader.start()
    SHARDS.save(pipe)
    reader.join(30)
    assert pipe.is_fifo()
    assert Partition.load(copy) == SHARDS
