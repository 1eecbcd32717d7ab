"""How many threads a native call may use. Results never depend on it."""

import os
import sys

from torchfedshard._core.arguments import as_int

_MAX_THREADS = 1024


def thread_count(requested: int | None = None) -> int:
    if requested is not None:
        return min(as_int(requested, "num_threads", minimum=1), _MAX_THREADS)
    if _in_dataloader_worker():
        return 1
    if configured := _positive_setting("TORCHFEDSHARD_NUM_THREADS"):
        return min(configured, _MAX_THREADS)
    return max(1, _usable_cpus() // (_positive_setting("LOCAL_WORLD_SIZE") or 1))


def _in_dataloader_worker() -> bool:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def _usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _positive_setting(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"{variable} must be a positive integer, not {text!r}")
    return int(text)
