"""The sampler's checkpoint: a flat dict of plain values."""

import hashlib
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.arrays import Array
from torchfedshard.sampling._point import Leg, ResumePoint

FORMAT_VERSION = 2

Settings = dict[str, bool | int | str | None]
"""Everything besides the epoch that decides the order. Equal on all ranks."""

_FIELDS = ("version", "num_replicas", "epoch", "position", "finished")
# Every state has these. A later setting is written only when it is used, and makes it version 2.
_VERSION_1_SETTINGS = {
    *("dataset_size", "partition", "local_sizes", "balance", "max_repeats", "shuffle", "seed"),
    *("order", "tail", "layout", "offset", "num_padded", "num_samples"),
}
# A new world size has to change these.
_TIED_TO_WORLD_SIZE = ("num_padded", "offset", "local_sizes", "exchange")
_POSITION_WITH_LEGS = re.compile(r"([1-9]\d{0,38}@[1-9]\d{0,17} )+\d{1,39}")


def digest(array: Array) -> str:
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return hashlib.sha256(little_endian.data).hexdigest()[:16]


def write_state(point: ResumePoint, world_size: int, settings: Settings) -> dict[str, Any]:
    """Earlier legs go into the position's value, as in ``"120@3 45@9 10"``.

    A key that came and went would be dropped by ``torch.distributed.checkpoint``.
    """
    check_unit(point, "max_tokens" in settings)
    legs = "".join(f"{leg.steps * leg.world_size}@{leg.world_size} " for leg in point.legs)
    return {
        "version": 1 if settings.keys() == _VERSION_1_SETTINGS and not legs else 2,
        "num_replicas": world_size,
        "epoch": point.epoch,
        "position": f"{legs}{point.position}" if legs else point.position,
        "finished": point.finished,
        **settings,
    }


def read_state(
    state: Any,
    settings_at: Callable[[int], Settings],
    world_size: int,
    is_overridden: Callable[[ResumePoint], bool],
    lies_beyond: Callable[[ResumePoint], bool],
) -> ResumePoint:
    """Return the point from which ``world_size`` ranks go on, or raise if they cannot.

    ``is_overridden`` says whether ``set_epoch`` has moved on, so that the position is not used.
    """
    point = _read_point(state)
    saved_world_size = as_int(state["num_replicas"], "state['num_replicas']", minimum=1)
    settings, is_used = settings_at(point.epoch), point.is_midway and not is_overridden(point)
    _check_settings(state, settings, world_size, is_used)
    in_batches, obstacle = "max_tokens" in settings, _obstacle_to_resizing(settings)
    # In one shared order of indices, a position means the same on any number of ranks.
    has_legs = bool(in_batches or settings["partition"]) and not obstacle
    if point.legs and not has_legs:
        raise ValueError(f"state is damaged: its position is {reprlib.repr(state['position'])}")
    if is_used and (has_legs or obstacle):
        _leg(point.position, saved_world_size)
    if has_legs and point.position and saved_world_size != world_size:
        legs = (*point.legs, _leg(point.position, saved_world_size))
        point = ResumePoint(point.epoch, legs=legs)
    point = point._replace(in_batches=in_batches)
    if is_used and lies_beyond(point):
        raise ValueError(f"state is damaged: position {point.position} lies beyond the epoch")
    return point


def check_unit(point: ResumePoint, in_batches: bool) -> None:
    """A sampler shares its position with the ``TokenBatchSampler`` around it."""
    if point.is_midway and point.in_batches != in_batches:
        units = "batches, not samples" if point.in_batches else "samples, not batches"
        raise ValueError(
            f"the sampler's position in this epoch counts {units}; once it has a "
            "TokenBatchSampler, read, save and load only through that or its ShardLoader"
        )


def _read_point(state: Any) -> ResumePoint:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {reprlib.repr(state)}")
    version = as_int(state.get("version", FORMAT_VERSION), "state['version']", minimum=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"state has format version {version}, newer than this release's {FORMAT_VERSION}; "
            "upgrade torchfedshard"
        )
    _require_fields(state, _FIELDS)
    epoch, position, legs = as_int(state["epoch"], "state['epoch']"), state["position"], []
    if version > 1 and isinstance(position, str) and _POSITION_WITH_LEGS.fullmatch(position):
        *earlier, last = position.split()
        position, legs = int(last), [_leg(*map(int, leg.split("@"))) for leg in earlier]
    position = as_int(position, "state['position']", maximum=2**128)
    if as_flag(state["finished"], "state['finished']"):
        return ResumePoint(epoch, finished=True)
    return ResumePoint(epoch, position, legs=tuple(legs))


def _leg(position: int, world_size: int) -> Leg:
    if position % world_size:
        raise ValueError(f"state is damaged: position {position} is not a whole number of steps")
    return Leg(world_size, position // world_size)


def _check_settings(
    state: Mapping[str, Any], settings: Settings, world_size: int, is_midway: bool
) -> None:
    _require_fields(state, sorted(_VERSION_1_SETTINGS))
    if unknown := [name for name in state if name not in settings and name not in _FIELDS]:
        raise ValueError(
            f"state has the keys {reprlib.repr(unknown)}, which are unknown to this sampler; build "
            "it with the options that it was saved with, and keep other values beside the state"
        )
    has_later_keys = len(state) > len(_FIELDS) + len(_VERSION_1_SETTINGS)
    if state["version"] > 1 and not has_later_keys and not isinstance(state["position"], str):
        raise ValueError(
            "state has version 2 but none of its keys, as when torch.distributed.checkpoint loads "
            "it for a sampler with other options; build the sampler as it was"
        )
    saved_world_size = state["num_replicas"]
    resized = saved_world_size != world_size
    if resized and is_midway and (obstacle := _obstacle_to_resizing(settings)):
        raise ValueError(
            f"state was saved in mid-epoch with num_replicas={saved_world_size}, and with "
            f"{obstacle} the rest cannot be split exactly among {world_size}; resume on "
            f"{saved_world_size} ranks, or from the end of an epoch"
        )
    if state["version"] == 1:  # It does not name the exchange that a dataset came from.
        settings = {name: value for name, value in settings.items() if name != "exchange"}
    differences = [
        f"{name} was {reprlib.repr(state.get(name))} and is now {reprlib.repr(value)}"
        for name, value in settings.items()
        if not _same(state.get(name), value)
        and not (resized and not is_midway and name in _TIED_TO_WORLD_SIZE)
    ]
    if differences:
        raise ValueError(
            f"state is from a sampler with other settings: {'; '.join(differences)}. "
            "Build the sampler as it was, or start from set_epoch without this state"
        )


def _require_fields(state: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in state]:
        raise ValueError(
            f"state lacks {', '.join(missing)}; pass what DistributedShardSampler.state_dict() gave"
        )


def _same(saved: Any, current: Any) -> bool:
    return isinstance(saved, int | str | None) and saved == current


def _obstacle_to_resizing(settings: Settings) -> str | None:
    """Name an option that ties the rest of an epoch to the number of ranks."""
    for name in ("local_sizes", "num_padded", "num_samples", "blocks"):
        if settings.get(name):
            return name
    if settings["offset"] is not None:
        return "offset"
    return None if settings["layout"] == "stride" else "layout='block'"
