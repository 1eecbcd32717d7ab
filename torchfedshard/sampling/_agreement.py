"""Checks that the ranks' samplers together read every sample."""

from collections.abc import Callable
from typing import TypedDict

import torch.distributed as dist

from torchfedshard._core.ids import digest_of_ids
from torchfedshard._core.labels import Labels
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard._distributed.ranks import Group, has_process_group
from torchfedshard.sampling._positions.state import Settings
from torchfedshard.sampling._sharding import Sharding


class _Report(TypedDict):
    """What a rank tells the others of its sampler."""

    settings: Settings
    rank: int
    ids: str | None


def check_agreement(
    sharding: Sharding,
    settings: Callable[[int], Settings],
    epoch: int,
    group: Group,
    ids: Labels | None,
) -> None:
    """Raise on all ranks of ``group`` unless their samplers agree. It is a collective."""
    if not has_process_group():
        if sharding.ranks.world_size > 1:
            raise ValueError("check_ranks needs a process group; call init_process_group first")
        _report(sharding, settings, epoch, ids)
        return
    communicator = Communicator(group, "check_ranks")
    with communicator.together():
        try:
            report = _report(sharding, settings, epoch, ids)
        except Exception as error:  # A partition function may raise anything.
            raise ValueError(f"the sampler failed: {type(error).__name__}: {error}") from error
    if sharding.data.is_local and communicator.size <= sharding.ranks.world_size:
        report["ids"] = None  # No other rank has this dataset, so none needs its digest.
    reports = communicator.gather(report)
    problem = (
        describe_disagreement([each["settings"] for each in reports])
        or _unread_ranks(reports, sharding.ranks.world_size)
        or _other_ids(reports, sharding.data.is_local)
    )
    if problem:
        raise ValueError(
            f"the ranks' samplers disagree: {problem}. Build all samplers with the same arguments"
        )


def _report(
    sharding: Sharding, settings: Callable[[int], Settings], epoch: int, ids: Labels | None
) -> _Report:
    sharding.data.check()
    rank, world_size, _ = sharding.ranks
    common: Settings = {
        "epoch": epoch,
        "num_replicas": world_size,
        "ids": None if ids is None else "given",
    }
    return {
        "settings": settings(epoch) | common,
        "rank": rank,
        "ids": None if ids is None else digest_of_ids(ids, sharding.data.size),
    }


def _unread_ranks(reports: list[_Report], num_replicas: int) -> str | None:
    claimed = [each["rank"] for each in reports]
    # A group must cover the data only if it is the whole job, or has num_replicas members.
    must_cover = len(claimed) in (num_replicas, dist.get_world_size())
    if not must_cover or len(taken := set(claimed)) == num_replicas:
        return None
    unread = next(rank for rank in range(num_replicas) if rank not in taken)
    overlap = "some read the same samples, and " if len(taken) < len(claimed) else ""
    return (
        f"their rank arguments are {claimed} of {num_replicas}, so {overlap}nobody reads the "
        f"samples of rank {unread}"
    )


def _other_ids(reports: list[_Report], is_local: bool) -> str | None:
    first_with_dataset: dict[int, int] = {}
    for member, report in enumerate(reports):
        first = first_with_dataset.setdefault(report["rank"] if is_local else 0, member)
        if report["ids"] != reports[first]["ids"]:
            return (
                f"ids on rank {member} are not those of rank {first} in the same order, so an "
                "index means different samples; sort the list that the dataset is made from"
            )
    return None
