"""Describes an exchange in a few lines."""

from torchfedshard._core.arrays import FloatArray, IntArray, sums_by
from torchfedshard.partition._cells import Cells


def held_after(held: Cells, moves: IntArray) -> Cells:
    sender, receiver, cluster, count = moves.T
    return held.plus(sender, cluster, -count).plus(receiver, cluster, count)


def round_time(held: Cells, compute: FloatArray) -> float:
    return float((sums_by(held.client, held.count, len(compute)) * compute).max())


def before_and_after(before: Cells, moves: IntArray, compute: FloatArray | None) -> dict[str, str]:
    after, lines = held_after(before, moves), {}
    if compute is not None:
        times = round_time(before, compute), round_time(after, compute)
        lines["round"] = "{:g} s before, {:g} s after".format(*times)
    return lines | {"skew": f"{before.skew():.4f} before, {after.skew():.4f} after"}


def aligned(lines: dict[str, str]) -> str:
    width = max(map(len, lines)) + 2
    return "\n".join(f"  {name:<{width}}{text}" for name, text in lines.items())
