"""The sampler's checkpoint: a flat dict of plain values."""

import hashlib
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.arrays import Array
from torchfedshard.sampling._tracker import ResumePoint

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


def digest(array: Array) -> str:
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return hashlib.sha256(little_endian.data).hexdigest()[:16]


def write_state(point: ResumePoint, world_size: int, settings: Settings) -> dict[str, Any]:
    version = 1 if settings.keys() == _VERSION_1_SETTINGS else 2
    return {"version": version, "num_replicas": world_size, **point._asdict(), **settings}


def read_point(state: Any) -> ResumePoint:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {reprlib.repr(state)}")
    version = as_int(state.get("version", FORMAT_VERSION), "state['version']", minimum=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"state has format version {version}, newer than this release's {FORMAT_VERSION}; "
            "upgrade torchfedshard"
        )
    _require_fields(state, _FIELDS)
    point = ResumePoint(
        as_int(state["epoch"], "state['epoch']"),
        as_int(state["position"], "state['position']", maximum=2**128),
        as_flag(state["finished"], "state['finished']"),
    )
    return ResumePoint(point.epoch, 0, True) if point.finished else point


def check_settings(
    state: Mapping[str, Any], settings: Settings, world_size: int, position: int
) -> None:
    """Raise unless a sampler with ``settings`` can go on from ``position`` of the saved epoch."""
    _require_fields(state, sorted(_VERSION_1_SETTINGS))
    if unknown := [name for name in state if name not in settings and name not in _FIELDS]:
        raise ValueError(
            f"state has the keys {reprlib.repr(unknown)}, which are unknown to this sampler; build "
            "it with the options that it was saved with, and keep other values beside the state"
        )
    saved_world_size = as_int(state["num_replicas"], "state['num_replicas']", minimum=1)
    resized = saved_world_size != world_size
    if resized and position > 0 and (obstacle := _obstacle_to_resizing(settings)):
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
        and not (resized and position == 0 and name in _TIED_TO_WORLD_SIZE)
    ]
    if differences:
        raise ValueError(
            f"state is from a sampler with other settings: {'; '.join(differences)}. "
            "Build the sampler as it was, or start from set_epoch without this state"
        )
    if position % world_size and _obstacle_to_resizing(settings):
        raise ValueError(f"state is damaged: position {position} is not a whole number of steps")


def _require_fields(state: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in state]:
        raise ValueError(
            f"state lacks {', '.join(missing)}; pass what DistributedShardSampler.state_dict() gave"
        )


def _same(saved: Any, current: Any) -> bool:
    return isinstance(saved, int | str | None) and saved == current


def _obstacle_to_resizing(settings: Settings) -> str | None:
    """Name an option under which the indices taken so far are not a prefix of one shared order."""
    for name in ("partition", "local_sizes", "num_padded", "num_samples"):
        if settings[name]:
            return name
    if settings["offset"] is not None:
        return "offset"
    return None if settings["layout"] == "stride" else "layout='block'"
