"""Reads an exchanged partition through DataLoader workers, and tries the guards."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchfedshard as tfs


def error_of(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return None


def main(folder):
    launcher = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    too_early = tfs.DistributedShardSampler(10)
    alone_on_purpose = tfs.DistributedShardSampler(10, num_replicas=1)
    rank = int(launcher["RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=int(launcher["WORLD_SIZE"]))

    # Rank 0 holds 0..59 and rank 1 holds 60..89. Labels are parities.
    shards = tfs.Partition.from_indices([range(60), range(60, 90)])
    transition = [[[0, 0.5], [0, 0]], [[0, 0], [0.2, 0]]]
    exchanged = tfs.Exchange.from_transition(shards, np.arange(90) % 2, transition).apply()
    report = {}
    for context, tail in (("fork", "repeat"), ("spawn", "pad")):
        dataset = tfs.PaddedDataset(range(90))
        sampler = tfs.DistributedShardSampler(dataset, partition=exchanged, tail=tail)
        sampler.check_ranks()
        options = {"multiprocessing_context": context, "persistent_workers": True}
        loader = DataLoader(
            dataset, 8, sampler=sampler, num_workers=1 + (context == "fork"), **options
        )
        report[context] = []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            batches = []
            for indices, is_real in loader:
                dist.barrier()  # Unequal steps would hang here, as in DDP.
                batches.append(indices[is_real].tolist())
            report[context].append(batches)

    def check(dataset=90, **options):
        return error_of(tfs.DistributedShardSampler(dataset, **options).check_ranks)

    report["errors"] = {
        "seed": check(seed=rank),
        "dataset_size": check(90 + rank),
        "tail": check(tail=["pad", "drop"][rank]),
        "partition": check(partition=tfs.partition.iid(90, 2, seed=rank)),
        "rank arguments": check(rank=0),
        "before the process group": error_of(lambda: next(iter(too_early))),
        "on rank 1: ": error_of([sampler, too_early][rank].check_ranks),
    }
    report["alone"] = sorted(alone_on_purpose)
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
