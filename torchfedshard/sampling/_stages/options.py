"""The sampler's plain options, checked one by one."""

from collections.abc import Mapping

from torchfedshard._core.arguments import as_choice, as_flag, as_int
from torchfedshard._core.seeds import as_seed, derive_key

_MAX_EPOCH_SIZE = 2**44
"""Beyond this size, weights in floating point no longer give exact counts."""


class Default(int):
    """Marks an argument's default, to tell it from the same number passed by the user."""


class Options:
    """Checks the sampler's plain arguments, and holds what they mean."""

    def __init__(
        self,
        *,
        shuffle: bool,
        seed: int,
        order: str,
        tail: str | None,
        drop_last: bool,
        layout: str | None,
        offset: int | None,
        num_padded: int,
        num_samples: int | None,
        epoch_size: int | None,
        world_size: int,
    ) -> None:
        self.shuffle, self.seed = as_flag(shuffle, "shuffle"), as_seed(seed)
        self.order = as_choice(order, "order", ("native", "torch", "mindspore"))
        self.num_padded = as_int(num_padded, "num_padded")
        if layout is not None:
            layout = as_choice(layout, "layout", ("stride", "block"))
        if num_samples is not None:
            num_samples = as_int(num_samples, "num_samples") or None
        if epoch_size is not None:
            epoch_size = as_int(epoch_size, "epoch_size", minimum=1, maximum=_MAX_EPOCH_SIZE)
        if offset is not None:
            offset, layout = as_int(offset, "offset", minimum=-(2**63)), "block"
            if not 0 <= offset <= world_size:
                raise ValueError(
                    f"offset must be from 0 to num_replicas={world_size}, not {offset}; "
                    "for MindSpore's -1, pass None"
                )
        self.layout, self.offset = layout, offset
        self.num_samples, self.epoch_size = num_samples, epoch_size

        asked = _asked_tail(tail, as_flag(drop_last, "drop_last"), offset)
        self.tail = asked or "repeat"
        self.is_tail_named = tail is not None
        """Whether the user passed ``tail`` itself."""
        self.is_tail_default = asked is None
        """Whether neither ``tail``, ``drop_last`` nor ``offset`` has chosen the tail rule."""

    def key(self, purpose: str, *numbers: int) -> int:
        return derive_key(self.seed, purpose, *numbers)


def refuse_beside(option: str, why: str, others: Mapping[str, bool]) -> None:
    """Raise if one of ``others`` is in use."""
    used = [other for other, is_used in others.items() if is_used]
    if used:
        raise ValueError(f"{option} cannot be combined with {used[0]}: {why}; leave one out")


def _asked_tail(tail: str | None, drop_last: bool, offset: int | None) -> str | None:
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
