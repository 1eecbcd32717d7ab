"""Runs HiGHS so that Ctrl-C stops it.

A solve gets half a second in this process. One that needs more starts again in a child process.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torchfedshard._core.arrays import Array
from torchfedshard.exchange._planner.child_process import ChildProcess

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_SECONDS_IN_PROCESS = 0.5
"""It decides where a solve runs, and never its result."""
_MAX_VARIABLES_IN_PROCESS = 40_000
"""A larger problem overruns a time limit while it is set up."""


class Solver(NamedTuple):
    """Call it with ``linprog`` or ``milp``, the costs, and their keywords."""

    child: ChildProcess

    def __call__(
        self, function: Callable[..., object], costs: Array, **keywords: Any
    ) -> "OptimizeResult":
        if not self.child.is_started and len(costs) <= _MAX_VARIABLES_IN_PROCESS:
            options = keywords.get("options", {}) | {"time_limit": _SECONDS_IN_PROCESS}
            start = time.perf_counter()
            result = function(costs, **keywords | {"options": options})
            if time.perf_counter() - start < _SECONDS_IN_PROCESS:
                return result
        return self.child.call(function, costs, **keywords)


def solved(result: "OptimizeResult") -> "OptimizeResult":
    if not result.success:
        raise RuntimeError(f"HiGHS could not plan the exchange: {result.message}")
    return result
