"""Runs every framework's cases in one launch, since their imports are slow: FOLDER.

The first launch in FOLDER, on two ranks, trains, stops and resumes. A second, on three, goes on
from the checkpoints that the first left.
"""

import gc
import importlib
import json

import torch.distributed as dist
from framework_job import FOLDER

CASES = ["recipe", "lightning", "accelerate", "transformers", "trl", "augmented"]

if __name__ == "__main__":  # Spawned workers import this file.
    dist.init_process_group("gloo")
    report, rank, num_ranks = {}, dist.get_rank(), dist.get_world_size()
    modules = [importlib.import_module(f"{name}_cases") for name in CASES]
    gc.freeze()  # Each run of a Trainer collects garbage, which would visit all that was imported.
    for module in modules:
        report |= dict(module.first_launch() if num_ranks == 2 else module.second_launch())
    (FOLDER / f"rank {rank} of {num_ranks}.json").write_text(json.dumps(report))
    dist.destroy_process_group()
