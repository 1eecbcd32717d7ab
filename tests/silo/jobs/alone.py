"""A group of one rank still goes through its backend, so one GPU is enough to try NCCL."""

import torch
import torch.distributed as dist

import torchfedshard as tfs


def check_planning_and_agreeing(rank, world_size, folder):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    labels = torch.arange(3_000, device=device) % 300  # Its counts take several chunks.
    dataset = tfs.ArrayDataset(labels)
    result = tfs.exchange_samples(dataset, labels, max_moves=9, chunk_bytes=1024, store=folder)
    assert [int(sample) for sample in result] == result.clusters.tolist() == labels.tolist()
    tfs.DistributedShardSampler(result).check_ranks()


def check_reshuffling_has_a_gloo_group_of_its_own(rank, world_size, folder):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    data = tfs.ReshuffledDataset(tfs.ArrayDataset(torch.arange(50, device=device)), 0.5)
    listed = tfs.Reshuffle(tfs.Partition.from_indices([range(50)]), 0.5)
    for epoch in range(3):
        data.set_epoch(epoch)
        dist.all_reduce(torch.ones(1, device=device))
        assert [int(sample) for sample in data] == listed(epoch)[0].tolist()
    data.close()
