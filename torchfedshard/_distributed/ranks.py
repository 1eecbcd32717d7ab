"""Which rank this is, and how many there are."""

from typing import NamedTuple

import torch.distributed as dist

from torchfedshard._core.arguments import as_int, int_from_environment


class Ranks(NamedTuple):
    rank: int
    world_size: int
    assumed: bool = False
    """Nothing said how many ranks there are, so one process was assumed."""


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def discover_ranks(num_replicas: int | None = None, rank: int | None = None) -> Ranks:
    """Take the arguments, else the process group, else RANK and WORLD_SIZE, else one process."""
    if num_replicas is not None:
        num_replicas = as_int(num_replicas, "num_replicas", minimum=1)
    if rank is not None:
        rank = as_int(rank, "rank")
    elif num_replicas == 1:
        rank = 0

    grouped = has_process_group()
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
    return Ranks(rank or 0, num_replicas)


def confirm_ranks(ranks: Ranks, owner: str) -> None:
    """Raise if one process was assumed and the job has turned out to have more."""
    if ranks.assumed and (world_size := discover_ranks().world_size) > 1:
        raise ValueError(
            f"this {owner} was built before the process group and assumed one process, but the "
            f"job has {world_size} ranks, which would all read the same samples; build it after "
            "init_process_group, or pass num_replicas and rank"
        )
