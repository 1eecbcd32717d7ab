"""How many threads a native call may use. Results never depend on it."""

import os
import sys

from torchfedshard._core.arguments import as_int, int_from_environment

_MAX_THREADS = 1024


def thread_count(requested: int | None = None) -> int:
    if requested is not None:
        return min(as_int(requested, "num_threads", minimum=1), _MAX_THREADS)
    if _in_dataloader_worker():
        return 1
    if configured := int_from_environment("TORCHFEDSHARD_NUM_THREADS", 1):
        return min(configured, _MAX_THREADS)
    return max(1, _usable_cpus() // (int_from_environment("LOCAL_WORLD_SIZE", 1) or 1))


def _in_dataloader_worker() -> bool:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def _usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
