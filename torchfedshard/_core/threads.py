"""How many threads a native call may use. Results never depend on it."""

import contextlib
import functools
import math
import os
import re
import sys
from pathlib import Path

from torchfedshard._core.arguments import as_int, int_from_environment

_MAX_THREADS = 1024
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The ranks on this machine, as Open MPI, MPICH, MVAPICH and srun state them.
_MPI_LOCAL_SIZES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def thread_count(requested: int | None = None) -> int:
    if requested is not None:
        return min(as_int(requested, "num_threads", minimum=1), _MAX_THREADS)
    if _in_dataloader_worker():
        return 1
    if configured := int_from_environment("TORCHFEDSHARD_NUM_THREADS", 1):
        return min(configured, _MAX_THREADS)
    return max(1, _cpus_of_this_rank())


def _in_dataloader_worker() -> bool:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def _cpus_of_this_rank() -> int:
    machine = min(os.cpu_count() or 1, _cpu_quota())
    usable = min(machine, len(os.sched_getaffinity(0))) if sys.platform == "linux" else machine
    # These two are torchrun's and DeepSpeed's.
    if ranks := int_from_environment("LOCAL_WORLD_SIZE", 1) or _stated_ranks("LOCAL_SIZE"):
        return usable // ranks
    if ranks := max(map(_stated_ranks, _MPI_LOCAL_SIZES)):
        # These launchers may have pinned the rank to its share already.
        return min(usable, machine // ranks)
    # Lightning and torch.multiprocessing do not say, so all ranks may be on this machine.
    return usable // (_stated_ranks("WORLD_SIZE") or _process_group_size())


def _stated_ranks(variable: str) -> int:
    """Return the number that a variable begins with, or 0. Slurm writes ``4(x2),3``."""
    number = re.match(r"\d+", os.environ.get(variable, ""))
    return int(number[0]) if number else 0


def _process_group_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


@functools.cache
def _cpu_quota() -> int:
    """Return the CPUs that Linux's control groups allow, as under ``docker --cpus``."""
    try:
        memberships = os.fsdecode(_OWN_CGROUPS.read_bytes())
    except OSError:
        memberships = ""
    cpus = _MAX_THREADS
    for controllers, group in re.findall(r"^\d+:(.*?):/(.*)", memberships, re.MULTILINE):
        if not controllers:
            mount, files = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1 of control groups.
            mount, files = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's quota binds too, and a container may see its own group as the root.
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((mount / folder / f).read_text() for f in files).split()
                if quota.isdecimal():  # No limit is "max" or "-1".
                    cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus
