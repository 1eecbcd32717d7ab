"""Makes long calls into SciPy in a child process, which Ctrl-C can end. They ignore signals.

This file is also the child's script. A fork would hang on the threads of HiGHS, and a spawn by
``multiprocessing`` would run the user's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any


class ChildProcess:
    """A context manager. The process starts with the first call."""

    def __init__(self) -> None:
        self._process: Any = None

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def call(
        self, function: Callable[..., object], *arguments: object, **keywords: object
    ) -> object:
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe)
        try:
            _send(sys.path, self._process.stdin)
            _send((function, arguments, keywords), self._process.stdin)
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise RuntimeError(
                f"the planner's child process ended with status {self._process.wait()}; if memory "
                "ran out, plan for fewer clients or clusters"
            ) from None

    def __enter__(self) -> "ChildProcess":
        return self

    def __exit__(self, *error: object) -> None:
        if self._process is not None:
            self._process.kill()
            with suppress(BrokenPipeError), self._process:  # Closes the pipes, and waits.
                pass


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # HiGHS may print.
    with suppress(BrokenPipeError, EOFError):
        while True:
            sys.path[:] = pickle.load(sys.stdin.buffer)
            function, arguments, keywords = pickle.load(sys.stdin.buffer)
            _send(function(*arguments, **keywords), results)


if __name__ == "__main__":
    _serve()
