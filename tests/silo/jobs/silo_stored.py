"""The exchanges behind tests/stored/silo-store-*, which are the stores of rank 0 of 2.

Run as a job, it writes the store of version 2. Those of version 1 came from ``exchange`` alone.
"""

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


def exchange(kind, **options):
    source = source_of(kind, dist.get_rank())
    clusters = ["theirs" if dist.get_rank() else "ours"] * len(source)
    transition = [[0.5, 0.25], [1, 0]]
    return tfs.exchange_samples(source, clusters, transition=transition, uplink=[1.5, 1], **options)


def exchange_of_version_2(**options):
    private = [dist.get_rank() == 0, False, False, False]
    return exchange("rows", private=private, ids=list("abcd"), **options)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    exchange_of_version_2(store=None if dist.get_rank() else STORED / "silo-store-v2")
    dist.destroy_process_group()
