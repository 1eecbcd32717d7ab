"""One silo: exchanges the files in its own folder, and keeps the arrivals beside them."""

import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import torchfedshard as tfs

os.chdir(sys.argv[1])
dist.init_process_group("gloo")
paths = sorted(Path("data").iterdir())
samples = [(np.load(path), path.name) for path in paths]
tfs.exchange_samples(samples, [path.stem[:3] for path in paths], max_moves=6, store="arrivals")
dist.destroy_process_group()
