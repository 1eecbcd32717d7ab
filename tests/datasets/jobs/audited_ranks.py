"""Audits of two ranks that this process starts with one dataset, and of their workers: FOLDER."""

import json
import sys
from dataclasses import astuple
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchfedshard as tfs

SIZE = 21


def outcome(audited, *expected, **options):
    try:
        return astuple(audited.report(*expected, **options))
    except (TypeError, ValueError) as error:
        return str(error)


def read(audited, indices, **options):
    audited.reset()
    list(DataLoader(audited, 4, sampler=indices, **options))
    return audited


def run(rank, inherited, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    alone, _ = dist.new_subgroups(1)
    shards = tfs.Partition.from_indices([range(10), range(10, SIZE)])
    own, found = shards[rank].tolist(), {}

    for name, audited in {"built": tfs.AuditedDataset(range(SIZE)), "inherited": inherited}.items():
        found[name] = {
            "own": outcome(read(audited, own, num_workers=2), own),
            "alone": outcome(audited, group=alone),
            "tail": outcome(read(audited, tfs.DistributedShardSampler(audited))),
            "first client": outcome(read(audited, range(10)), own),
            "bad on one rank": outcome(audited, [SIZE * rank]),
        }

    local = read(tfs.AuditedDataset(range(3 + rank)), [0, 1, 1])
    found["local"] = [outcome(local), outcome(local, shared=False), outcome(local, shared=rank)]
    found["one sample"] = outcome(read(tfs.AuditedDataset([7]), [0]))

    labels = torch.full([8], rank)
    silo = tfs.AuditedDataset(tfs.exchange_samples(tfs.ArrayDataset(labels), labels))
    list(tfs.ShardLoader(silo, 4))
    found["silo"] = outcome(silo)

    # Only one rank spawns a worker, as that takes seconds.
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(inherited, 4, sampler=own, **(spawned if rank else {}))
    found["spawned worker"] = []
    for _ in range(2):
        inherited.reset()
        list(loader)
        found["spawned worker"].append(outcome(inherited, own))
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, audited = Path(sys.argv[1]), tfs.AuditedDataset(range(SIZE))
    torch.multiprocessing.start_processes(run, (audited, folder), nprocs=2, start_method="fork")
    (folder / "parent.json").write_text(json.dumps(outcome(audited)))
