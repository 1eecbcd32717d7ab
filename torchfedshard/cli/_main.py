"""Parses the command line, runs the command, and reports what went wrong in one line."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torchfedshard
from torchfedshard.cli import _export, _inspect, _partition, _prepare

_COMMANDS = (_partition, _inspect, _export, _prepare)
_PROGRAM = "torchfedshard"
# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in a user's script would break when a like-named flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        _report("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line on ``argv``, by default the process's, and return the exit status.

    Examples:
        >>> main(["inspect", "missing.npz"])
        1
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        status = _PIPE_CLOSED
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        _report("error", _describe(error))
        status = 1
    _drop_unwritable_output()
    return status


def _run(argv: Sequence[str] | None) -> int:
    parser = _Parser(prog=_PROGRAM, description="Split a dataset among federated clients.")
    parser.add_argument(
        "--version", action="version", version=f"{_PROGRAM} {torchfedshard.__version__}"
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _report("warning", str(message))
        args.run(args)
    return 0


def _drop_unwritable_output() -> None:
    """Keep Python from trying again at exit, and printing what went wrong a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _report(level: str, message: str) -> None:
    line = "".join(c if c.isprintable() else " " for c in message).strip()
    print(f"{_PROGRAM}: {level}: {line}", file=sys.stderr)
