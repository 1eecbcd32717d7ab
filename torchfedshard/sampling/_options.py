"""The sampler's plain options, checked one by one and against each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchfedshard._core.arguments import as_choice, as_flag, as_int
from torchfedshard._core.seeds import as_seed

TAILS = ("repeat", "drop", "pad", "uneven")
LAYOUTS = ("stride", "block")
ORDER_NAMES = ("native", "torch", "mindspore")

_NEEDS_SHARED_SOURCE = "it applies only where the ranks share the whole dataset"
_CONFLICTS = {
    "partition": {"local_sizes": "a partition indexes one dataset that all ranks can read"},
    **{
        option: dict.fromkeys(("partition", "local_sizes"), _NEEDS_SHARED_SOURCE)
        for option in ("layout", "offset", "num_padded")
    },
}


@dataclass(frozen=True)
class Options:
    shuffle: bool
    seed: int
    order: str
    tail: str
    layout: str
    offset: int | None
    num_padded: int
    num_samples: int | None


def checked_options(keywords: Mapping[str, Any], world_size: int) -> Options:
    offset, layout, num_samples = keywords["offset"], keywords["layout"], keywords["num_samples"]
    if offset is not None:
        offset = as_int(offset, "offset", minimum=-(2**63))
        if not 0 <= offset <= world_size:
            raise ValueError(
                f"offset must be from 0 to num_replicas={world_size}, not {offset}; "
                "for MindSpore's -1, pass None"
            )
    layout = "stride" if layout is None else as_choice(layout, "layout", LAYOUTS)
    return Options(
        shuffle=as_flag(keywords["shuffle"], "shuffle"),
        seed=as_seed(keywords["seed"]),
        order=as_choice(keywords["order"], "order", ORDER_NAMES),
        tail=_chosen_tail(keywords["tail"], as_flag(keywords["drop_last"], "drop_last"), offset),
        layout=layout if offset is None else "block",
        offset=offset,
        num_padded=as_int(keywords["num_padded"], "num_padded"),
        num_samples=None if num_samples is None else as_int(num_samples, "num_samples") or None,
    )


def refuse_conflicts(
    keywords: Mapping[str, Any],
    options: Options,
    more: Mapping[str, Mapping[str, str]],
    is_reshuffled: bool,
) -> None:
    """Raise if two options in use conflict. ``more`` has an order's, with their reasons."""
    in_use = {name: value is not None for name, value in keywords.items()} | {
        "layout": keywords["layout"] == "block",
        "layout='stride'": keywords["layout"] == "stride",
        "a ReshuffledDataset": is_reshuffled,
        "a partition function": callable(keywords["partition"]),
        "num_padded": options.num_padded > 0,
        "shuffle=False": not options.shuffle,
        "order": options.order != "native",
        f"tail={options.tail!r}": True,
    }
    for first, reasons in (_CONFLICTS | dict(more)).items():
        for second, why in reasons.items():
            if in_use[first] and in_use.get(second):
                raise ValueError(f"{first} cannot be combined with {second}: {why}; leave one out")


def _chosen_tail(tail: Any, drop_last: bool, offset: int | None) -> str:
    requests = {}
    if tail is not None:
        requests[f"tail={tail!r}"] = as_choice(tail, "tail", TAILS)
    if drop_last:
        requests["drop_last=True (which means tail='drop')"] = "drop"
    if offset is not None:
        requests[f"offset={offset} (which means tail='uneven')"] = "uneven"
    if len(set(requests.values())) > 1:
        raise ValueError(f"{' contradicts '.join(requests)}; leave one out")
    return next(iter(requests.values()), "repeat")
