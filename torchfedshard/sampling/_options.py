"""The sampler's plain options, checked one by one and against each other."""

from dataclasses import dataclass
from typing import Any

from torchfedshard._core.arguments import as_choice, as_flag, as_int
from torchfedshard._core.seeds import as_seed

TAILS = ("repeat", "drop", "pad", "uneven")
LAYOUTS = ("stride", "block")
ORDERS = ("native", "torch", "mindspore")

_NEEDS_SHARED_SOURCE = "it applies only where the ranks share the whole dataset"
_CONTRADICTIONS = (
    ("partition", "local_sizes", "a partition indexes one dataset that all ranks can read"),
    *(
        (option, source, _NEEDS_SHARED_SOURCE)
        for option in ("layout", "offset", "num_padded")
        for source in ("partition", "local_sizes")
    ),
    ("balance", "num_padded", "placeholders have no label"),
    ("balance", "shuffle=False", "a balanced epoch is a random draw"),
    ("balance", "order", "only the native order can draw by label"),
)


@dataclass(frozen=True)
class Options:
    shuffle: bool
    seed: int
    order: str
    max_repeats: int | None
    tail: str
    layout: str
    offset: int | None
    num_padded: int
    num_samples: int | None


def checked_options(
    *,
    world_size: int,
    shuffle: Any,
    seed: Any,
    drop_last: Any,
    partition: Any,
    local_sizes: Any,
    balance: Any,
    max_repeats: Any,
    tail: Any,
    num_samples: Any,
    num_padded: Any,
    layout: Any,
    offset: Any,
    order: Any,
) -> Options:
    if offset is not None:
        offset = as_int(offset, "offset", minimum=-(2**63))
        if not 0 <= offset <= world_size:
            raise ValueError(
                f"offset must be from 0 to num_replicas={world_size}, not {offset}; "
                "for MindSpore's -1, pass None"
            )
    if max_repeats is not None:
        max_repeats = as_int(max_repeats, "max_repeats", minimum=1)
    checked_layout = "stride" if layout is None else as_choice(layout, "layout", LAYOUTS)
    options = Options(
        shuffle=as_flag(shuffle, "shuffle"),
        seed=as_seed(seed),
        order=as_choice(order, "order", ORDERS),
        max_repeats=None if balance is None else max_repeats,
        tail=_chosen_tail(tail, as_flag(drop_last, "drop_last"), offset),
        layout=checked_layout if offset is None else "block",
        offset=offset,
        num_padded=as_int(num_padded, "num_padded"),
        num_samples=None if num_samples is None else as_int(num_samples, "num_samples") or None,
    )
    in_use = {
        "partition": partition is not None,
        "local_sizes": local_sizes is not None,
        "balance": balance is not None,
        "layout": checked_layout != "stride",
        "offset": offset is not None,
        "num_padded": options.num_padded > 0,
        "shuffle=False": not options.shuffle,
        "order": options.order != "native",
    }
    for first, second, reason in _CONTRADICTIONS:
        if in_use[first] and in_use[second]:
            raise ValueError(f"{first} cannot be combined with {second}: {reason}; leave one out")
    return options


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
