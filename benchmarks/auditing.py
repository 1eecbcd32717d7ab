"""What ``AuditedDataset`` adds to a shuffled Fashion-MNIST epoch from torchvision."""

from collections.abc import Iterator
from functools import partial

from torch.utils.data import DataLoader

import torchfedshard as tfs
from benchmarks.harness import Row, agree, measure
from benchmarks.loading import BATCH_SIZE, _epoch, fashion_mnist


def run(scale: float) -> Iterator[Row]:
    images = fashion_mnist(max(BATCH_SIZE, round(10_000 * scale)))
    audited = tfs.AuditedDataset(images)
    epochs = {
        name: partial(_epoch, DataLoader(dataset, BATCH_SIZE, shuffle=True))
        for name, dataset in {"audited": audited, "plain": images}.items()
    }
    epochs["audited"]()
    agree(audited.report().once == len(images), "the samples read")
    times = measure(epochs, repeats=15, budget=10)
    work = "A stock loader's epoch of 10,000 Fashion-MNIST images, in an `AuditedDataset`"
    yield Row(work, "The dataset alone", times["audited"], times["plain"], within=1.1)
