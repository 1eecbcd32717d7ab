"""Ctrl-C ends a long native call, on any number of threads, and leaves nothing running."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from torchfedshard import partition

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

CLASSES = np.arange(100_000)
# Each of these takes minutes when left alone.
LONG_CALLS = {
    "dirichlet": lambda: partition.dirichlet(CLASSES, 100_000, alpha=0.5),
    "self-balancing": lambda: partition.dirichlet(CLASSES, 99_999, alpha=2, self_balancing=True),
    "an alpha per client": lambda: partition.dirichlet(CLASSES, 100_000, alpha=CLASSES + 1),
}


@contextmanager
def signal_after(seconds, handler):
    previous = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_the_call_and_its_threads(name, threads, monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", str(threads))
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), signal_after(0.1, signal.default_int_handler):
        LONG_CALLS[name]()
    assert time.monotonic() - start < 10  # Far from both outcomes, so that load cannot matter.
    assert partition.dirichlet(CLASSES % 10, 5, alpha=1).sizes.sum() == len(CLASSES)


def test_a_handler_that_returns_lets_the_call_finish_unchanged():
    def call():
        return partition.dirichlet(CLASSES % 1_000, 3_000, alpha=0.5)

    def handler(*_):
        nested.append(partition.dirichlet(CLASSES % 10, 5, alpha=1))

    nested = []
    with signal_after(0.01, handler):
        shards = call()
    assert shards == call()
    assert nested == [partition.dirichlet(CLASSES % 10, 5, alpha=1)]


def test_python_exits_cleanly_while_another_thread_is_in_a_long_call():
    script = """
import threading, time
from torchfedshard.partition import dirichlet

class SlowToExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

slow = SlowToExit()
options = {"args": (range(10**5), 10**5), "kwargs": {"alpha": 1}, "daemon": True}
threading.Thread(target=dirichlet, **options).start()
time.sleep(0.5)
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (job.returncode, job.stderr) == (0, b"")
