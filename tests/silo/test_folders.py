"""Who may read the folders that hold samples, and which left-overs are removed."""

import errno
import multiprocessing
import os
import signal
import stat
from contextlib import closing

import numpy as np
import pytest

import torchfedshard as tfs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and signals")
OWN = ["a", "b", "c", "d"]


def write_store(folder):
    tfs.exchange_samples(OWN, [0] * 4, store=folder)


def write_cache(folder):
    images, labels = np.zeros((8, 2, 2), np.uint8), np.arange(8) % 2
    shards = tfs.partition.iid(8, 2)
    tfs.preprocess(
        (images, labels), (images, labels), partitioner=lambda _: shards, cache_dir=folder
    )


def modes_within(folder):
    paths = [path for path in folder.rglob("*") if path.suffix != ".lock"]
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode) & 0o777) for path in paths}


@pytest.mark.parametrize("write", [write_store, write_cache])
@pytest.mark.parametrize("below", [".", "new/folder"])
@pytest.mark.parametrize(
    ("mode", "group"), [(0o755, 0), (0o750, 0), (0o1777, 0), (0o770, 0o70), (0o2755, 0o50)], ids=oct
)
def test_samples_are_their_owners_unless_a_group_shares_the_folder(
    tmp_path, write, below, mode, group
):
    tmp_path.chmod(mode)
    write(tmp_path / below)
    assert modes_within(tmp_path) == {(True, 0o700 | group), (False, 0o600 | group & 0o60)}


def test_the_arrivals_of_a_reshuffle_are_their_owners(tmp_path):
    with closing(tfs.ReshuffledDataset(OWN, 1, store=tmp_path / "new")):
        assert modes_within(tmp_path) == {(True, 0o700), (False, 0o600)}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


KILLED_JOBS = {
    "exchange": lambda folder: tfs.exchange_samples(OWN, [0] * 4, store=folder, approve=die),
    "reshuffle": lambda folder: die(tfs.ReshuffledDataset(OWN, 1, store=folder)),
}


@pytest.mark.parametrize("job", KILLED_JOBS)
def test_what_a_killed_job_left_is_cleared_and_nothing_else(tmp_path, job):
    process = multiprocessing.get_context("fork").Process(target=KILLED_JOBS[job], args=[tmp_path])
    process.start()
    process.join()
    assert (process.exitcode, len(list(tmp_path.glob("*.tmp")))) == (-signal.SIGKILL, 1)
    (tmp_path / "notes.tmp").mkdir()
    write_store(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["exchanged", "notes.tmp"]


def test_a_live_folder_stays_also_if_it_is_old_or_another_nodes(tmp_path, monkeypatch):
    with closing(tfs.ReshuffledDataset(OWN, 1, store=tmp_path)):
        (live,) = tmp_path.glob("*.tmp")
        os.utime(live, (0, 0))
        tfs.ReshuffledDataset(OWN, 1, store=tmp_path).close()
        assert live.exists()
        monkeypatch.setattr("platform.node", lambda: "another node")
        monkeypatch.setattr("fcntl.flock", lambda *_: None)  # It sees no lock of the first.
        tfs.ReshuffledDataset(OWN, 1, store=tmp_path).close()
        assert live.exists()


def test_an_atomic_write_never_locks_the_file_that_it_writes(tmp_path, monkeypatch):
    """SMB refuses a write through any other descriptor than the one that has the lock."""
    locked = set()
    monkeypatch.setattr("fcntl.flock", lambda file, _: locked.add(os.fstat(file).st_ino))
    tfs.partition.iid(10, 2).save(tmp_path / "shards")
    assert locked
    assert (tmp_path / "shards").stat().st_ino not in locked


def test_an_atomic_write_needs_no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    tfs.partition.iid(10, 2).save(tmp_path / "shards")
    assert os.listdir(tmp_path) == ["shards"]
