"""The exchanges behind tests/stored/silo-store-v1-*, which are the stores of rank 0 of 2."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from silo_specimens import specimens

import torchfedshard as tfs

STORED = Path(__file__).parents[2] / "stored"


def source_of(kind, rank):
    if kind == "records":
        return list(specimens().items()) if rank else ["a", "b", "c", "d"]
    ids = np.arange(4, dtype=np.int16) + 10 * rank
    return tfs.ArrayDataset({"id": ids, "pair": torch.tensor(np.c_[ids, -ids]).bfloat16()})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for kind in ("records", "rows"):
        source = source_of(kind, rank)
        tfs.exchange_samples(
            source,
            ["theirs" if rank else "ours"] * len(source),
            transition=[[0.5, 0.25], [1, 0]],
            uplink=[1.5, 1],
            store=None if rank else STORED / f"silo-store-v1-{kind}",
        )
    dist.destroy_process_group()
