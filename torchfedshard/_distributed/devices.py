"""Which device a process group's collectives use, and whether each rank has a GPU of its own."""

import os
import platform
from weakref import WeakSet

import torch
import torch.distributed as dist

_CHECKED_GROUPS: "WeakSet[dist.ProcessGroup]" = WeakSet()
"""The groups whose ranks have been found on different GPUs."""


def device_and_backend(group: "dist.ProcessGroup | None") -> tuple[torch.device, str]:
    """Return where tensors must lie for a collective, and the backend that then carries them.

    That is the CPU if the group can use it. Otherwise it is the ``device_id`` that was passed to
    ``init_process_group``, or else the current device of the group's type.
    """
    group = group or dist.group.WORLD
    assert group is not None
    # The config reads like "cpu:gloo,cuda:nccl". `get_backend` would say "undefined" for a group
    # that was started without naming a backend.
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if "cpu" in backends:
        return torch.device("cpu"), backends["cpu"]
    device = group.bound_device_id or torch.device(next(iter(backends)))
    return device, backends[device.type]


def refuse_shared_gpus(group: "dist.ProcessGroup", device: torch.device, caller: str) -> None:
    """Raise on all ranks if two of them would give NCCL one GPU, though they can see several.

    This is a collective until it has passed once for the group. It goes through the group's store,
    because NCCL may hang instead of failing: if the script has already used the group, rank 0 has
    a communicator for GPU 0, and never joins the one that the other ranks start for that GPU.
    """
    if group in _CHECKED_GROUPS:
        return
    first_users: dict[bytes, int] = {}
    for rank, gpu in enumerate(_gather_through_store(group, _name_of_gpu(device))):
        if gpu in first_users:
            raise ValueError(
                f"{caller} communicates over NCCL, which needs a GPU for each rank, but ranks "
                f"{first_users[gpu]} and {rank} have the same current GPU; call "
                "torch.cuda.set_device(local_rank) first, or pass device_id to init_process_group"
            )
        if gpu != b"any":
            first_users[gpu] = rank
    _CHECKED_GROUPS.add(group)


def _name_of_gpu(device: torch.device) -> str:
    """Return a name that is unique in the job, or "any" where sharing a GPU is left to NCCL."""
    if torch.cuda.device_count() == 1 or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return "any"
    return f"{platform.node()} {torch.cuda.get_device_properties(device).uuid}"


def _gather_through_store(group: "dist.ProcessGroup", text: str) -> list[bytes]:
    store, rank = group.get_group_store(), dist.get_rank(group)
    # Each attempt has keys of its own, so that no rank reads what another wrote for an earlier one.
    attempt = store.add(f"torchfedshard/gpu-checks/{rank}", 1)
    keys = [f"torchfedshard/gpus/{attempt}/{each}" for each in range(dist.get_world_size(group))]
    store.set(keys[rank], text)
    return store.multi_get(keys)
