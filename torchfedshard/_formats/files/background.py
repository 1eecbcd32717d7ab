"""Threads that do not keep the process alive, so that Ctrl-C ends it while a server stalls.

Python waits at exit for the threads of a ``ThreadPoolExecutor``, however long they take.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

_REQUESTS_AT_ONCE = 16
_SECONDS_AT_EXIT = 2

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_Task = tuple[Future[Any], Callable[[], object]]

_unfinished: dict[Future[Any], int] = {}
"""Each task that has not ended, with the id of its process."""


class Pool:
    """Runs tasks in their order on up to ``num_threads`` threads, which end with the pool."""

    def __init__(self, num_threads: int) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._unstarted = num_threads
        weakref.finalize(self, self._tasks.put, None)

    def submit(self, work: Callable[[], _Out]) -> Future[_Out]:
        future: Future[_Out] = Future()
        _unfinished[future] = os.getpid()
        self._tasks.put((future, work))
        if self._unstarted > 0:
            self._unstarted -= 1
            threading.Thread(target=_serve, args=[self._tasks], daemon=True).start()
        return future


def map_requests(work: Callable[[_In], _Out], items: Sequence[_In], is_remote: bool) -> list[_Out]:
    """Like ``map``, but overlaps the waits for remote storage."""
    if not is_remote or len(items) == 1:
        return list(map(work, items))
    pool = Pool(_REQUESTS_AT_ONCE)
    futures = [pool.submit(partial(work, item)) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def finished_within(seconds: float, work: Callable[[], _Out]) -> Future[_Out] | None:
    """Run ``work`` on a thread of its own. Return ``None`` and abandon it if it takes too long."""
    future: Future[_Out] = Future()
    threading.Thread(target=_run, args=[future, work], daemon=True).start()
    return future if wait([future], seconds).done else None


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while (task := tasks.get()) is not None:
        _run(*task)
        _unfinished.pop(task[0])
        del task  # An idle thread must not keep the task's result in memory.
    tasks.put(None)  # This ends the pool's next thread.


def _run(future: Future[_Out], work: Callable[[], _Out]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _let_running_tasks_end() -> None:
    """Wait briefly, because a thread that returns from Arrow while Python shuts down can crash."""
    own = [future for future, pid in list(_unfinished.items()) if pid == os.getpid()]
    wait([future for future in own if not future.cancel()], _SECONDS_AT_EXIT)
