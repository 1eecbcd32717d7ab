"""The planner's keywords, checked as far as they can be without the data."""

import math
import reprlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from torchfedshard._core.arguments import (
    as_choice,
    as_floats,
    as_int,
    as_number,
    as_positive,
    plain_scalar,
)
from torchfedshard._core.arrays import FloatArray, IntArray, first_true, to_numpy
from torchfedshard._core.labels import Labels
from torchfedshard._core.types import Numbers
from torchfedshard.exchange._holdings import as_downlink, as_uplink
from torchfedshard.exchange._planner.latency import Latency
from torchfedshard.exchange._planner.links import Links

_LONGEST, _LARGEST = 1e100, 2**36
"""Up to these seconds a sample and these sizes, no round and no sum overflows."""


@dataclass(frozen=True, eq=False)
class PlanOptions:
    max_moves: int | float | None
    """A float is a fraction of all samples."""
    latency: Latency
    links: Links
    compute: FloatArray | None
    max_round_time: float | None
    sizes: IntArray | Literal["free"] | None
    min_size: int

    @classmethod
    def of(
        cls,
        num_clients: int,
        *,
        max_moves: float | None,
        max_latency: float | None,
        uplink: Numbers | None,
        downlink: Numbers | None,
        links: Numbers | Labels | None,
        compute: Numbers | None,
        max_round_time: float | None,
        sizes: Numbers | Literal["free"] | None,
        min_size: int,
    ) -> "PlanOptions":
        latency = Latency(
            as_uplink(uplink, num_clients),
            as_downlink(downlink, num_clients),
            math.inf if max_latency is None else as_number(max_latency, "max_latency", minimum=0),
        )
        return cls(
            None if max_moves is None else _as_budget(max_moves),
            latency,
            Links.of(links, num_clients),
            None if compute is None else _as_compute(compute, num_clients),
            None if max_round_time is None else as_positive(max_round_time, "max_round_time"),
            None if sizes is None else _as_sizes(sizes, num_clients),
            as_int(min_size, "min_size"),
        )

    def __post_init__(self) -> None:
        if self.compute is not None and self.sizes is not None:
            raise ValueError("compute and sizes both decide the sizes; pass one or the other")
        if self.max_round_time is not None and self.compute is None:
            raise ValueError(
                f"max_round_time={self.max_round_time} needs compute, the seconds that each client "
                "takes for one sample"
            )
        if self.min_size != 1 and self.keeps_sizes:
            raise ValueError(
                f"min_size={self.min_size} has no effect while every client keeps its size; pass "
                "compute or sizes, or leave min_size out"
            )

    @property
    def keeps_sizes(self) -> bool:
        return self.compute is None and self.sizes is None

    def budget(self, num_samples: int) -> int | None:
        """Return how many samples may move."""
        if not isinstance(self.max_moves, float):
            return self.max_moves
        # The product alone would make 0.29 of 100 samples 28.
        nearest = round(self.max_moves * num_samples)
        return nearest - (nearest / max(num_samples, 1) > self.max_moves)


def _as_budget(max_moves: object) -> int | float:
    value = plain_scalar(max_moves)
    if not isinstance(value, float):
        return as_int(value, "max_moves")
    if not 0 <= value < 1:
        raise ValueError(
            f"max_moves must be an integer, or a fraction of at least 0 and below 1, not {value}; "
            "for no limit, leave it out"
        )
    return value


def _as_compute(compute: object, num_clients: int) -> FloatArray:
    seconds = as_floats(compute, "compute", (num_clients,), "each client's seconds per sample")
    if (client := first_true(~((seconds > 0) & (seconds < _LONGEST)))) is not None:
        raise ValueError(
            f"compute[{client}] is {seconds[client]}; the seconds that client {client} takes for "
            f"one sample must be greater than 0, and below {_LONGEST}"
        )
    return seconds


def _as_sizes(sizes: object, num_clients: int) -> IntArray | Literal["free"]:
    if isinstance(sizes, str):
        as_choice(sizes, "sizes", ["free"])
        return "free"
    values = np.asarray(to_numpy(sizes), dtype=object)
    if values.shape != (num_clients,):
        raise ValueError(
            f'sizes must be "free", or one integer for each of the {num_clients} clients, not '
            f"{reprlib.repr(sizes)}"
        )
    return np.array([as_int(n, f"sizes[{at}]", maximum=_LARGEST) for at, n in enumerate(values)])
