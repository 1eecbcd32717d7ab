"""Collectives on groups that cannot use the CPU. Usage: backends.py CHECK

The checks whose names begin with ``nccl`` need a GPU for each of their two ranks.
"""

import os
import signal
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torchfedshard as tfs

RANK = int(os.environ["RANK"])
TIMEOUT = timedelta(seconds=30)
SHARED_GPU = r"ranks 0 and 1 have the same current GPU; call torch\.cuda\.set_device"


class Sent(Exception):
    """Ends a collective that cannot run here, and has the device of its tensor."""


def check_ranks(group=None):
    tfs.DistributedShardSampler(10).check_ranks(group)


def exchange(group=None):
    result = tfs.exchange_samples([RANK] * 4, [RANK] * 4, group=group)
    assert sorted(result) == [0, 0, 1, 1]


def a_group_for_another_device():
    """The group is a real one for the meta device, whose tensors have no bytes to send."""

    def stop(output, source, *arguments, **options):
        raise Sent(source.device.type)

    group = dist.new_group(backend="meta:gloo")
    with mock.patch.multiple(dist, all_gather=stop, all_to_all_single=stop):
        for collective in (check_ranks, exchange):
            with pytest.raises(Sent, match="meta"):
                collective(group)


def as_if_nccl(group, gpu, num_gpus=2):
    """Run a collective on a gloo group that says it is NCCL's, with this rank on GPU ``gpu``."""
    gpus = {
        "device_count": lambda: num_gpus,
        "get_device_properties": lambda device: SimpleNamespace(uuid=gpu),
    }
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cpu:nccl"),
        mock.patch.multiple(torch.cuda, **gpus),
    ):
        exchange(group)


def stand_ins():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    a_group_for_another_device()

    for _ in range(2):
        with pytest.raises(ValueError, match=SHARED_GPU):
            as_if_nccl(None, gpu=0)
    as_if_nccl(None, gpu=RANK)
    # In these two cases set_device is not the remedy, so NCCL has the last word.
    as_if_nccl(dist.new_group(), gpu=0, num_gpus=1)
    with mock.patch.dict(os.environ, NCCL_MULTI_RANK_GPU_ENABLE="1"):
        as_if_nccl(dist.new_group(), gpu=0)


def nccl_without_set_device():
    dist.init_process_group("nccl", timeout=TIMEOUT)
    dist.all_reduce(torch.ones(1, device=f"cuda:{RANK}"))  # As a model on that GPU would.
    for collective in (check_ranks, exchange):
        with pytest.raises(ValueError, match=SHARED_GPU):
            collective()
    torch.cuda.set_device(RANK)
    check_ranks()
    exchange()


def nccl_with_a_device_id():
    dist.init_process_group("nccl", timeout=TIMEOUT, device_id=torch.device("cuda", RANK))
    check_ranks()
    exchange()
    assert torch.cuda.max_memory_allocated(1 - RANK) == 0


def nccl_chosen_by_torch():
    torch.cuda.set_device(RANK)
    dist.init_process_group(timeout=TIMEOUT)
    check_ranks()
    exchange()


def nccl_with_a_rank_that_stalls():
    """Rank 1 stops answering after the first exchange. The job is expected to fail."""
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", timeout=timedelta(seconds=15))
    exchange()
    print("the first exchange has ended", flush=True)
    if RANK == 1:
        signal.pause()
    exchange()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
