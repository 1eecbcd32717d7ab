"""Sub-groups of three ranks, in any order and beside other groups."""

import inspect
from contextlib import closing

import torch.distributed as dist
from silo_job import from_all_ranks

import torchfedshard as tfs


def assert_reshuffles(rank, members, group):
    with closing(tfs.ReshuffledDataset([rank] * 12, 1, group=group, timeout=20)) as data:
        data.set_epoch(2)
        assert list(data) == data.origin[:, 0].tolist()
        assert set(data) == set(members)


def check_a_reshuffle_beside_another_group(rank, ranks, folder):
    group, _ = dist.new_group([0, 1]), dist.new_group([0, 2])
    if rank < 2:
        assert_reshuffles(rank, [0, 1], group)
    dist.barrier(dist.new_group())  # The job can still make groups of its own.


def check_a_reshuffle_that_is_built_again_and_again(rank, ranks, folder):
    group = dist.new_group([1, 2])
    for _ in range(20 * (rank > 0)):
        assert_reshuffles(rank, [1, 2], group)
    assert from_all_ranks(rank) == [0, 1, 2]


def check_a_group_whose_ranks_are_not_sorted(rank, ranks, folder):
    if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        return
    group = dist.new_group([1, 0], sort_ranks=False)
    if rank < 2:
        assert_reshuffles(rank, [0, 1], group)
        result = tfs.exchange_samples([rank] * 4, [rank] * 4, group=group)
        assert list(result) == result.origin[:, 0].tolist() == [rank] * 2 + [1 - rank] * 2
        assert result.sent[:, 1].tolist() == [1 - rank] * 2
