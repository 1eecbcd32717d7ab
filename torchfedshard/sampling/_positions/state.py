"""The stored form of a position: a flat dict of plain values."""

import hashlib
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchfedshard._core.arguments import as_flag, as_int, check_version
from torchfedshard._core.arrays import Array
from torchfedshard.sampling._positions.position import Position, Segment

_VERSION = 3

Settings = dict[str, bool | int | str | None]
"""Everything besides the epoch that decides the order. Equal on all ranks."""

State = Mapping[str, Any]
"""What a user passes to ``load_state_dict``. Its values are checked as they are read."""

_FIELDS = ("version", "num_replicas", "epoch", "position", "finished")
# Every state has these. Any other setting is written only when it is used.
_COMMON_SETTINGS = (
    "dataset_size",
    "partition",
    "local_sizes",
    "balance",
    "max_repeats",
    "shuffle",
    "seed",
    "order",
    "tail",
    "layout",
    "offset",
    "num_padded",
    "num_samples",
)
_TURN = ("client", "round")
# Between epochs, the first set of settings may always change, the second if the number of ranks
# has changed, and the third if the dataset has grown or has other files.
_FREE = {"weights", "proportions", "files"}
_TIED_TO_RANKS = {"num_padded", "offset", "local_sizes", "exchange"}
_TIED_TO_DATA = {"dataset_size", "partition", "balance", "parts", "blocks", "lengths", "num_padded"}
_POSITION_WITH_SEGMENTS = re.compile(r"([1-9]\d{0,38}@[1-9]\d{0,17} )+\d{1,39}")


def digest(array: Array) -> str:
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return hashlib.sha256(little_endian.data).hexdigest()[:16]


def write_state(position: Position, world_size: int, settings: Settings) -> dict[str, Any]:
    """Return the state that ``read_state`` reads.

    ``torch.distributed.checkpoint`` silently drops the keys that the loading side lacks. So earlier
    segments go into the position's value, as in ``"120@3 45@9 10"``, and the value of ``order``
    lists the settings that not every state has.
    """
    position.check_unit("max_tokens" in settings)
    segments = "".join(
        f"{segment.steps * segment.world_size}@{segment.world_size} "
        for segment in position.segments
    )
    return {
        "version": _VERSION,
        "num_replicas": world_size,
        "epoch": position.epoch,
        "position": f"{segments}{position.taken}" if segments else position.taken,
        "finished": position.finished,
        **settings,
        "order": " ".join([str(settings["order"]), *sorted(settings.keys() - _COMMON_SETTINGS)]),
    }


def read_state(state: State, settings_at: Callable[[int], Settings], world_size: int) -> Position:
    """Return the position from which ``world_size`` ranks go on, or raise if they cannot."""
    position = _read_position(state)
    saved_world_size = as_int(state["num_replicas"], "state['num_replicas']", minimum=1)
    settings, saved = settings_at(position.epoch), _saved_settings(state)
    is_resized = saved_world_size != world_size
    obstacle = _obstacle_to_resizing(saved) or _obstacle_to_resizing(settings)
    if position.is_midway and is_resized and obstacle:
        raise ValueError(
            f"state was saved in mid-epoch with num_replicas={saved_world_size}, and with "
            f"{obstacle} the rest cannot be split exactly among {world_size}; resume on "
            f"{saved_world_size} ranks, or from the end of an epoch"
        )
    _check_turn(saved, settings)
    # A state that names no turn is compared by its seed, which differs from turn to turn too.
    settings = {name: it for name, it in settings.items() if name not in _TURN or name in saved}
    if state["version"] == 1:  # Version 1 does not name the exchange that a dataset came from.
        settings = {name: value for name, value in settings.items() if name != "exchange"}
    _check_settings(saved, settings, _changeable(position, saved, settings, is_resized))

    # If all ranks stride through one order of indices, a count means the same on any number.
    in_batches = "max_tokens" in settings
    is_strided = settings["layout"] == "stride" and not (
        in_batches or obstacle or settings["partition"] or "blocks" in settings
    )
    if position.segments and (is_strided or obstacle):
        raise ValueError(f"state is damaged: its position is {reprlib.repr(state['position'])}")
    if position.taken and not is_strided:
        segment = _segment(position.taken, saved_world_size)
        if is_resized:
            position = Position(position.epoch, segments=(*position.segments, segment))
    return position._replace(in_batches=in_batches and position.is_midway)


def _read_position(state: State) -> Position:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {reprlib.repr(state)}")
    check_version(state.get("version", _VERSION), _VERSION, "state")
    _require(state, (*_FIELDS, *_COMMON_SETTINGS))
    epoch, taken, segments = as_int(state["epoch"], "state['epoch']"), state["position"], []
    if isinstance(taken, str) and _POSITION_WITH_SEGMENTS.fullmatch(taken):
        *earlier, last = taken.split()
        taken, segments = (
            int(last),
            [_segment(*map(int, segment.split("@"))) for segment in earlier],
        )
    taken = as_int(taken, "state['position']", maximum=2**128)
    if as_flag(state["finished"], "state['finished']"):
        return Position(epoch, finished=True)
    return Position(epoch, taken, tuple(segments))


def _segment(taken: int, world_size: int) -> Segment:
    if taken % world_size:
        raise ValueError(f"state is damaged: position {taken} is not a whole number of steps")
    return Segment(world_size, taken // world_size)


def _saved_settings(state: State) -> Settings:
    saved = {name: value for name, value in state.items() if name not in _FIELDS}
    if damaged := [name for name, it in saved.items() if not isinstance(it, int | str | None)]:
        raise ValueError(f"state is damaged: its {damaged[0]} is {reprlib.repr(saved[damaged[0]])}")
    saved["order"], *listed = str(saved["order"]).split(" ")
    # Version 2 was written only with a further setting, or with segments.
    has_only_common = len(saved) == len(_COMMON_SETTINGS) and not isinstance(state["position"], str)
    if not saved.keys() >= set(listed) or (state["version"] == 2 and has_only_common):
        raise ValueError(
            f"state has lost the keys of {', '.join(listed) or 'its options'}, as when "
            "torch.distributed.checkpoint loads it for a sampler with other options; build the "
            "sampler with the options that it was saved with"
        )
    return saved


def _require(state: State, names: Iterable[str]) -> None:
    if missing := [name for name in names if name not in state]:
        raise ValueError(
            f"state lacks {', '.join(missing)}; pass what DistributedShardSampler.state_dict() gave"
        )


def _changeable(position: Position, saved: Settings, now: Settings, is_resized: bool) -> set[str]:
    """Return the settings that may differ from the saved ones."""
    if position.is_midway:
        return set()
    before, after = saved["dataset_size"], now["dataset_size"]
    has_grown = isinstance(before, int) and isinstance(after, int) and before < after
    has_other_files = "files" in saved and saved["files"] != now.get("files")
    names = _FREE | (_TIED_TO_RANKS if is_resized else set())
    if is_resized and None in (before, after):  # One rank alone has no local sizes.
        names |= {"dataset_size", "balance"}
    return names | (_TIED_TO_DATA if has_grown or has_other_files else set())


def _check_turn(saved: Settings, now: Settings) -> None:
    if "client" in saved and any(saved.get(name) != now.get(name) for name in _TURN):
        reads = "no turn"
        if "client" in now:
            reads = f"the turn of client {now['client']} in round {now['round']}"
        raise ValueError(
            f"state is from the turn of client {saved['client']} in round {saved.get('round')}, "
            f"but this sampler reads {reads}; load it only into the turn that saved it"
        )


def _check_settings(saved: Settings, now: Settings, changeable: set[str]) -> None:
    if unknown := [name for name in saved if name not in now and name not in changeable]:
        raise ValueError(
            f"state has the keys {reprlib.repr(unknown)}, which are unknown to this sampler; build "
            "it with the options that it was saved with, and keep other values beside the state"
        )
    differences = [
        f"{name} was {reprlib.repr(saved.get(name))} and is now {reprlib.repr(value)}"
        for name, value in now.items()
        if saved.get(name) != value and name not in changeable
    ]
    if differences:
        raise ValueError(
            f"state is from a sampler with other settings: {'; '.join(differences)}. Build the "
            "sampler with the saved settings, or start from set_epoch without this state"
        )


def _obstacle_to_resizing(settings: Settings) -> str | None:
    """Name what ties the rest of an epoch to the number of ranks."""
    if settings["local_sizes"]:
        return (
            "a silo's dataset, which is its rank's own,"
            if "exchange" in settings
            else "local_sizes"
        )
    if settings["offset"] is not None:
        return "offset"
    return next((name for name in ("num_padded", "num_samples") if settings[name]), None)
