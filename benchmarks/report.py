"""Formats benchmark rows as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.harness import Amount, Measurement, Row

PACKAGES = [
    "torch",
    "numpy",
    "scipy",
    "torchvision",
    "torchdata",
    "grain",
    "polars",
    "pyarrow",
    "datasets",
    "litdata",
    "webdataset",
    "flwr-datasets",
    "fedlab",
    "tensordict",
    "transformers",
]


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    parts = [
        f"{models[0] if models else platform.machine()}, {os.cpu_count()} CPUs",
        f"Python {platform.python_version()}",
    ]
    for package in PACKAGES:
        parts += [f"{package} {found.version}" for found in metadata.distributions(name=package)][
            :1
        ]
    return "; ".join(parts)


def meets_target(row: Row) -> bool:
    speedup = row.peer.seconds / row.ours.seconds
    return (
        (row.faster_by is None or speedup >= row.faster_by)
        and (row.within is None or 1 / speedup <= row.within)
        and (row.max_bytes is None or (row.ours.peak_bytes or 0) <= row.max_bytes)
    )


def comparison_table(rows: Sequence[Row]) -> str:
    header = ("Work", "Against", "Ours", "Theirs", "Ratio", "Target", "Peak memory: ours, theirs")
    lines = [
        (
            "" if number and rows[number - 1].work == row.work else row.work,
            row.against,
            _figure(row.ours),
            _figure(row.peer),
            _ratio(row),
            _target(row),
            f"{_memory(row.ours.peak_bytes)}, {_memory(row.peer.peak_bytes)}",
        )
        for number, row in enumerate(rows)
    ]
    return _table(header, lines)


def growth_table(rows: Sequence[Row], tenths: Sequence[Row]) -> str:
    """Show how our time and memory grow when the job grows tenfold."""
    header = ("Work", "Time at a tenth", "Growth", "Memory at a tenth", "Growth")
    lines = {}
    for row, tenth in zip(rows, tenths, strict=False):
        small, large = tenth.ours, row.ours
        # Below a megabyte, resident memory is mostly the allocator's noise.
        memory = max(large.peak_bytes or 0, 1e6) / max(small.peak_bytes or 0, 1e6)
        time = large.seconds / small.seconds
        cells = (_figure(small), f"{time:.1f}x", _memory(small.peak_bytes), f"{memory:.1f}x")
        lines.setdefault(row.work, (row.work, *cells))
    return _table(header, lines.values())


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def _ratio(row: Row) -> str:
    speedup = row.peer.seconds / row.ours.seconds
    if row.within is not None or speedup < 1:
        return f"{1 / speedup:.2f}x the {'bytes' if isinstance(row.ours, Amount) else 'time'}"
    return f"{speedup:,.{0 if speedup >= 20 else 1}f}x faster"


def _target(row: Row) -> str:
    parts = [
        row.faster_by and f"{row.faster_by:g}x",
        row.within and f"within {row.within:g}x",
        row.max_bytes and f"under {_memory(row.max_bytes)}",
    ]
    return ", ".join(filter(None, parts)) + ("" if meets_target(row) else " **missed**")


def _figure(measured: Measurement) -> str:
    return (_memory if isinstance(measured, Amount) else _time)(measured.seconds)


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _memory(size: float | None) -> str:
    if size is None:
        return "unknown"
    return "<1 MB" if size < 1e6 else f"{size / 1e6:,.0f} MB"
