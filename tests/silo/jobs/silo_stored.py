"""The exchanges behind tests/stored/silo-store-*, which are the stores of rank 0 of 2.

Run as a job, it writes those of version 3. Those of version 1 came from ``exchange`` alone.
"""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from silo_specimens import image_of, specimens

import torchfedshard as tfs

STORED = Path(__file__).parents[2] / "stored"


def source_of(kind, rank):
    if kind == "records":
        return list(specimens().items()) if rank else ["a", "b", "c", "d"]
    if kind == "pairs":
        return [(image_of("P"), 10 * rank + number) for number in range(4)]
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
    private = [dist.get_rank() == 0, False, False, False]
    for name, kind in (("v3", "rows"), ("v3-records", "pairs")):
        store = None if dist.get_rank() else STORED / f"silo-store-{name}"
        exchange(kind, private=private, store=store)
    dist.destroy_process_group()
