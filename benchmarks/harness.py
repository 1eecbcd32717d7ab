"""Times contenders in turn, and describes a comparison.

A suite is a module with ``run(scale: float) -> Iterator[Row]``. It sizes its work by ``scale``,
checks with :func:`agree` that the contenders give the same result, and yields its rows.
"""

import ctypes
import gc
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    """The median."""
    peak_bytes: int | None = None
    """How far the resident memory rose during one call, where that can be seen."""


class Amount(Measurement):
    """Bytes in the place of ``seconds``, for a row that compares sizes."""


@dataclass(frozen=True)
class Row:
    work: str
    """Names the row. It is the same at every scale, and gives the full size."""
    against: str
    ours: Measurement
    peer: Measurement
    faster_by: float | None = None
    """The target, if we must be at least this many times faster."""
    within: float | None = None
    """The target, if we may take at most this many times as long."""
    max_bytes: float | None = None


class UnavailableError(Exception):
    """A suite needs something that is not here. The message says how to get it."""


def import_peer(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"{error}; run `pip install -e '.[bench]'`") from error


def agree(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"the contenders disagree on {what}")


def run_on_two_ranks(module: str, scale: float) -> dict[str, Any]:
    """Run a module under torchrun on loopback, and return the JSON that it prints last."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", module, str(scale)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    job = subprocess.run(
        command,
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if job.returncode != 0:
        raise RuntimeError(f"the job failed:\n{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1])


def measure(
    contenders: Mapping[str, Callable[[], object]],
    *,
    repeats: int = 9,
    budget: float = 4.0,
    pause: float = 0.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Measurement]:
    """Call the contenders in turn, so that a slow spell of the machine hits them alike.

    The first call of each measures memory and is not timed, unless it alone takes ``budget``
    seconds. A contender is timed ``repeats`` times, or until it has had three calls and ``budget``.
    Each call follows a ``pause`` of that many seconds.
    """
    peaks, times = {}, {name: [] for name in contenders}
    for name, work in contenders.items():
        start = time.perf_counter()
        peaks[name] = peak_bytes(work)
        if (seconds := time.perf_counter() - start) > budget:
            times[name].append(seconds)
    for _ in range(repeats):
        for name, work in contenders.items():
            if len(times[name]) < 3 or sum(times[name]) < budget:
                if pause:
                    time.sleep(pause)
                times[name].append(_seconds(work, clock))
    return {name: Measurement(statistics.median(times[name]), peaks[name]) for name in contenders}


def peak_bytes(work: Callable[[], object]) -> int | None:
    """Call ``work``, and return how far the resident memory rose. Only Linux can tell."""
    if sys.platform != "linux":
        work()
        return None
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)  # Or freed pages would be reused.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    work()
    return max(0, _status_bytes("VmHWM") - before)


def _seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    result = work()
    seconds = clock() - start
    del result  # Freed after the clock has stopped.
    return seconds


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
