"""Which rank this is, and how many there are."""

import os
from typing import NamedTuple, TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchfedshard._core.arguments import as_int, int_from_environment
from torchfedshard._core.warn import warn

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"

# How many tasks srun, Open MPI, and MPICH or Intel MPI have started.
_TASK_COUNTS = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Ranks(NamedTuple):
    rank: int
    world_size: int
    assumed: bool = False
    """Whether the number of ranks came from neither an argument nor a process group."""


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def as_process_group(group: object) -> "dist.ProcessGroup | None":
    """Accept a process group or a one-dimensional ``DeviceMesh`` that this rank is in."""
    if group is None:
        return None
    if not has_process_group():
        raise ValueError("group needs a process group; call init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a mesh of {group.ndim} dimensions; pass the one whose ranks read "
                "different samples, such as mesh['dp']"
            )
        is_member = group.get_coordinate() is not None
        group = group.get_group() if is_member else dist.GroupMember.NON_GROUP_MEMBER
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not in group; only its members may pass it")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or a DeviceMesh, not {group!r}")
    return group


def ranks_of_reader(num_replicas: int | None, rank: int | None, group: Group) -> Ranks:
    """Return the ranks among which a sampler or a schedule splits its work."""
    if group is None:
        ranks = discover_ranks(num_replicas, rank)
        if ranks.assumed and int_from_environment("WORLD_SIZE", 1) is None:
            _warn_of_other_tasks()
        return ranks
    members = as_process_group(group)
    ranks = Ranks(dist.get_rank(members), dist.get_world_size(members))
    for name, given, found in zip(
        ("rank", "num_replicas"), (rank, num_replicas), ranks, strict=False
    ):
        if given is not None and as_int(given, name) != found:
            raise ValueError(f"{name} is {given}, but in group it is {found}; leave {name} out")
    return ranks


def discover_ranks(num_replicas: int | None = None, rank: int | None = None) -> Ranks:
    """Return this rank and the number of ranks.

    Each comes from its argument, or else from the process group, or else from the environment
    variable ``RANK`` or ``WORLD_SIZE``. Without any of those, this is the only process.
    """
    if num_replicas is not None:
        num_replicas = as_int(num_replicas, "num_replicas", minimum=1)
    if rank is not None:
        rank = as_int(rank, "rank")
    elif num_replicas == 1:
        rank = 0

    grouped = has_process_group()
    assumed = num_replicas is None and not grouped
    if num_replicas is None:
        num_replicas = dist.get_world_size() if grouped else int_from_environment("WORLD_SIZE", 1)
    if rank is None:
        rank = dist.get_rank() if grouped else int_from_environment("RANK", 0)

    if num_replicas is None:
        if rank:
            raise ValueError(
                f"rank is {rank}, but the number of ranks is unknown; pass num_replicas, or "
                "start the process group first"
            )
        return Ranks(0, 1, assumed=True)
    if rank is None and num_replicas > 1:
        raise ValueError(
            f"rank is unknown, though there are {num_replicas} ranks; pass rank, or start the "
            "process group first"
        )
    if (rank or 0) >= num_replicas:
        raise ValueError(f"rank must be less than num_replicas={num_replicas}, not {rank}")
    return Ranks(rank or 0, num_replicas, assumed)


def confirm_ranks(ranks: Ranks, owner: str) -> None:
    """Raise if the job has turned out to have another number of ranks than was assumed."""
    if ranks.assumed and (world_size := discover_ranks().world_size) not in (1, ranks.world_size):
        assumed = "one process" if ranks.world_size == 1 else f"{ranks.world_size} ranks"
        raise ValueError(
            f"this {owner} was built before the process group and assumed {assumed}, but the job "
            f"has {world_size} ranks, which would not read each sample once; build it after "
            "init_process_group, or pass num_replicas and rank"
        )


def _warn_of_other_tasks() -> None:
    for variable in _TASK_COUNTS:
        if (count := os.environ.get(variable, "")).isdecimal() and int(count) > 1:
            warn(
                f"{variable} is {count}, but there is no process group, so each task is rank 0 of "
                "1 and reads every sample; call init_process_group first, or pass num_replicas "
                "and rank (num_replicas=1 if the tasks are independent)"
            )
            return
