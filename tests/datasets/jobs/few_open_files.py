"""Holds COUNT MindRecord files of FOLDER, and half as many clients, with 256 descriptors."""

import pickle
import resource
import sys
from pathlib import Path

import numpy as np

import torchfedshard as tfs

folder, count = Path(sys.argv[1]), int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

records = tfs.MindRecordDataset([folder / f"{number}.mindrecord" for number in range(count)])
for dataset in (records, pickle.loads(pickle.dumps(records))):
    assert list(map(int, dataset.column("b"))) == list(range(count))

split = np.zeros((count // 2, 3), np.uint8), np.arange(count // 2)
one_each = tfs.Partition.from_indices(split[1][:, None])
data = tfs.preprocess(split, split, partitioner=lambda _: one_each, cache_dir=folder)
held = list(data.clients)
for clients in (held, pickle.loads(pickle.dumps(held))):
    assert [int(client[0][1]) for client in clients] == split[1].tolist()
    assert all(isinstance(client.data[0], np.memmap) for client in clients)
