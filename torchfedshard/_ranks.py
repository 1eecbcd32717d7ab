"""Which rank this is, and whether the ranks agree."""

import json
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfedshard._core.arguments import as_int, int_from_environment

_SHORT_TEXT = 504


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


def collective_device(group: "dist.ProcessGroup | None") -> torch.device:
    """Return where tensors must be for a collective: the CPU unless the backend cannot use it."""
    backend = str(dist.get_backend(group))
    if "nccl" in backend and "gloo" not in backend:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gather_json(value: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Return every rank's ``value``, sent as JSON. A collective."""
    device, world_size = collective_device(group), dist.get_world_size(group)

    def gather(mine: bytes) -> list[bytes]:
        source = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(device)
        parts = [torch.empty_like(source, device=device) for _ in range(world_size)]
        dist.all_gather(parts, source, group=group)
        return [part.cpu().numpy().tobytes() for part in parts]

    # Most values fit behind their length, which saves the second collective.
    text = json.dumps(value).encode()
    heads = gather(len(text).to_bytes(8, "little") + text[:_SHORT_TEXT].ljust(_SHORT_TEXT))
    longest = max(int.from_bytes(head[:8], "little") for head in heads)
    texts = [head[8:] for head in heads] if longest <= _SHORT_TEXT else gather(text.ljust(longest))
    return [json.loads(each) for each in texts]


def describe_disagreement(settings_by_rank: list[dict[str, Any]]) -> str | None:
    """Say which settings differ between ranks, or return ``None`` if all agree."""
    first = settings_by_rank[0]
    differences = []
    for name in first:
        for rank, settings in enumerate(settings_by_rank):
            if settings.get(name) != first[name]:
                differences.append(
                    f"{name} is {first[name]!r} on rank 0 but {settings.get(name)!r} on rank {rank}"
                )
                break
    return "; ".join(differences) or None
