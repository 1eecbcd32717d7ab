"""The sampler's plain options, checked one by one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchfedshard._core.arguments import as_choice, as_flag, as_int
from torchfedshard._core.seeds import as_seed, derive_key

_MAX_EPOCH_SIZE = 2**44
"""Beyond it, weights in floating point no longer give exact counts."""


class Default(int):
    """A default that can be told from the same number given by the user."""


@dataclass
class Options:
    """Takes the sampler's arguments, and holds what they mean."""

    shuffle: bool
    seed: int
    order: str
    tail: Any
    drop_last: bool
    layout: str | None
    offset: int | None
    num_padded: int
    num_samples: int | None
    epoch_size: int | None
    world_size: int

    def __post_init__(self) -> None:
        self.shuffle, self.seed = as_flag(self.shuffle, "shuffle"), as_seed(self.seed)
        self.order = as_choice(self.order, "order", ("native", "torch", "mindspore"))
        self.num_padded = as_int(self.num_padded, "num_padded")
        if self.layout is not None:
            self.layout = as_choice(self.layout, "layout", ("stride", "block"))
        if self.num_samples is not None:
            self.num_samples = as_int(self.num_samples, "num_samples") or None
        if self.epoch_size is not None:
            self.epoch_size = as_int(
                self.epoch_size, "epoch_size", minimum=1, maximum=_MAX_EPOCH_SIZE
            )
        if self.offset is not None:
            self.offset, self.layout = as_int(self.offset, "offset", minimum=-(2**63)), "block"
            if not 0 <= self.offset <= self.world_size:
                raise ValueError(
                    f"offset must be from 0 to num_replicas={self.world_size}, not {self.offset}; "
                    "for MindSpore's -1, pass None"
                )
        self.is_tail_named = self.tail is not None
        asked = _asked_tail(self.tail, as_flag(self.drop_last, "drop_last"), self.offset)
        self.is_tail_default, self.tail = asked is None, asked or "repeat"

    def key(self, purpose: str, *numbers: int) -> int:
        return derive_key(self.seed, purpose, *numbers)


def refuse_beside(option: str, why: str, others: Mapping[str, bool]) -> None:
    """Raise if one of ``others`` is in use."""
    for other, is_used in others.items():
        if is_used:
            raise ValueError(f"{option} cannot be combined with {other}: {why}; leave one out")


def _asked_tail(tail: Any, drop_last: bool, offset: int | None) -> str | None:
    requests = {}
    if tail is not None:
        requests[f"tail={tail!r}"] = as_choice(tail, "tail", ("repeat", "drop", "pad", "uneven"))
    if drop_last:
        requests["drop_last=True (which means tail='drop')"] = "drop"
    if offset is not None:
        requests[f"offset={offset} (which means tail='uneven')"] = "uneven"
    if len(set(requests.values())) > 1:
        raise ValueError(f"{' contradicts '.join(requests)}; leave one out")
    return next(iter(requests.values()), None)
