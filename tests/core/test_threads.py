"""How many threads a kernel is given. test_native.py checks that they run."""

import os
import sys

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchfedshard as tfs
from torchfedshard import _native
from torchfedshard._core import threads

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="affinity and quotas are Linux's")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """64 CPUs and no launcher. Returns the folder that stands for /proc/self and /sys/fs/cgroup."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    threads._cpu_quota.cache_clear()
    yield tmp_path
    threads._cpu_quota.cache_clear()


def threads_given(**options):
    counts, kernel = [], _native.group_dense

    def recording(labels, count):
        counts.append(count)
        return kernel(labels, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "group_dense", recording)
        tfs.ClusterIndex([1], **options)
    (count,) = counts
    return count


def test_the_argument_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "7")
    assert (threads_given(), threads_given(num_threads=5)) == (7, 5)
    assert threads_given(num_threads=10**9) == 1024


def test_settings_are_checked(monkeypatch):
    with pytest.raises(ValueError, match="num_threads"):
        tfs.ClusterIndex([1], num_threads=0)
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="TORCHFEDSHARD_NUM_THREADS"):
        tfs.ClusterIndex([1])


def test_a_worker_uses_one_thread_unless_asked(monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "7")
    loader = DataLoader(
        [{}, {"num_threads": 5}],
        collate_fn=lambda batch: threads_given(**batch[0]),
        num_workers=1,
        multiprocessing_context="fork",
    )
    assert list(loader) == [1, 5]


@on_linux
@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("variables", "pinned_to", "expected"),
    [
        ("", 64, 64),
        ("", 6, 6),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=16", 64, 16),
        ("LOCAL_WORLD_SIZE=4", 8, 2),
        ("LOCAL_WORLD_SIZE=100", 64, 1),
        ("LOCAL_WORLD_SIZE=4 SLURM_STEP_TASKS_PER_NODE=1(x2)", 64, 16),  # srun torchrun
        ("LOCAL_SIZE=4 WORLD_SIZE=16", 64, 16),  # DeepSpeed
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=4", 64, 16),  # Lightning
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_STEP_TASKS_PER_NODE=1 WORLD_SIZE=16", 64, 16),
        ("MPI_LOCALNRANKS=4", 64, 16),
        ("MV2_COMM_WORLD_LOCAL_SIZE=4", 64, 16),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3", 64, 16),
        ("SLURM_STEP_TASKS_PER_NODE=4", 8, 8),
        ("SLURM_TASKS_PER_NODE=4", 64, 64),  # A batch script, which is one process.
        ("WORLD_SIZE=-1 LOCAL_SIZE=large", 64, 64),
    ],
)
def test_a_rank_takes_its_share_of_the_cpus(monkeypatch, variables, pinned_to, expected):
    os.environ.update(pair.split("=") for pair in variables.split())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(pinned_to))
    assert threads_given() == expected


@pytest.mark.usefixtures("machine")
def test_spawned_ranks_are_counted_by_their_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        assert threads_given() == 16
    finally:
        dist.destroy_process_group()


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@on_linux
@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "800000 100000\n"}, 8),
        ("0::/", {"cpu.max": "125000 50000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "400000 100000", "pod/a:b/cpu.max": "800000 100000"}, 4),
        ("0::/pod/a:b", {"pod/cpu.max": "max 100000", "pod/a:b/cpu.max": "800000 100000"}, 8),
        ("1:cpu:/\n0::/", version_1("cpu", -1), 64),
        ("2:cpu,cpuacct:/docker/unseen", version_1("cpu", 600_000), 6),
        ("2:cpuset:/a\n1:cpu:/b", version_1("cpu/a", 100_000) | version_1("cpu/b", 600_000), 6),
    ],
)
def test_ranks_share_a_cpu_quota(machine, memberships, files, expected):
    for name, text in (files | {"cgroup": memberships + "\n"}).items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text)
    assert threads_given() == expected
    for variable in ("MPI_LOCALNRANKS", "LOCAL_WORLD_SIZE"):
        os.environ[variable] = "2"
        assert threads_given() == max(1, expected // 2)
