"""The tabular MindRecord job, a client's own dataset, and preprocessing in common: FOLDER."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import torchfedshard as tfs

CENSUS = Path(__file__).parents[2] / "datasets" / "mindrecord" / "a_census"
folder = Path(sys.argv[1])
dist.init_process_group("gloo")
report = {}

for name in ("train", "eval"):
    columns = ["data", "income_labels", "married_labels"]
    dataset = tfs.MindRecordDataset(CENSUS / f"{name}.mindrecord", columns)
    loader = tfs.make_loader(dataset, 3, train=name == "train", dtype=torch.float16, drop_last=True)
    report[name] = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        report[name].append(list(loader))

torch.manual_seed(0)
own = torch.utils.data.Subset(range(50), range(dist.get_rank(), 50, 2))
report["own"] = [
    torch.cat(list(tfs.ShardLoader(own, 4, num_replicas=1))).tolist() for _ in range(2)
]

split = np.arange(200, dtype=np.uint8).reshape(50, 2, 2), np.arange(50) % 5
dist.barrier()
data = tfs.preprocess(
    split,
    split,
    partitioner=lambda labels: tfs.partition.sorted_shards(labels, 2),
    cache_dir=folder / "cache",
    progress=lambda done, total: time.sleep(0.1),  # So that the other rank has to wait.
)
report |= {"from_cache": data.from_cache, "items": data.clients[dist.get_rank()][:][0]}
torch.save(report, folder / f"{dist.get_rank()}.pt")
dist.destroy_process_group()
