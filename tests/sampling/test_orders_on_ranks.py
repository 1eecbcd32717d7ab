"""``check_ranks`` on the settings of orders and batches. Under torchrun, this file is the job."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import ConcatDataset

import torchfedshard as tfs

Sampler = tfs.DistributedShardSampler
PARTS = ConcatDataset([range(1), range(3)])
# Each gives what ranks disagree on, if they pass different numbers.
BUILDERS = {
    "weights": lambda n: Sampler(4, weights=[1, 2, 3, n]),
    "proportions": lambda n: Sampler(PARTS, proportions=[1, n]),
    "parts": lambda n: Sampler(ConcatDataset([range(n), range(4 - n)]), proportions=[1, 1]),
    "epoch_size": lambda n: Sampler(4, epoch_size=n),
    "blocks": lambda n: Sampler(4, blocks=n),
    "block_window": lambda n: Sampler(4, blocks=1, block_window=n),
    "lengths": lambda n: tfs.TokenBatchSampler(Sampler(4), [1, 2, 3, n], 9),
    "max_tokens": lambda n: tfs.TokenBatchSampler(Sampler(4), [1] * 4, n),
    "padded": lambda n: tfs.TokenBatchSampler(Sampler(4), [1] * 4, 9, padded=n == 1),
}


def job(folder):
    dist.init_process_group("gloo")
    rank, errors = dist.get_rank(), {}
    for name, build in BUILDERS.items():
        build(1).check_ranks()
        try:
            build(1 + rank).check_ranks()
        except ValueError as error:
            errors[name] = str(error)
    # What describes a rank's own dataset may differ.
    own = {"dataset": 2 + rank, "local_sizes": [2, 3], "tail": "uneven"}
    Sampler(**own, blocks=1 + rank).check_ranks()
    Sampler(**own, balance=[rank] * (2 + rank), proportions={0: 1, 1: 2}).check_ranks()
    values = range(1, 3 + rank)
    tfs.TokenBatchSampler(Sampler(**own, weights=values), values, 9).check_ranks()
    (folder / f"{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


def test_every_rank_hears_which_setting_differs(torchrun, tmp_path):
    torchrun(2, __file__, tmp_path)
    for rank in range(2):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        for name in BUILDERS:
            assert f"disagree: {name} is " in errors[name]


if __name__ == "__main__":
    job(Path(sys.argv[1]))
