"""The data, the model and the stopped runs that the framework cases share."""

import contextlib
import json
import random
import shutil
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import StackDataset, TensorDataset, default_collate

import torchfedshard as tfs

FOLDER = Path(sys.argv[1])
SETUP = json.loads((FOLDER / "setup.json").read_text())
SIZE, BATCH, EPOCHS, STOPS = (SETUP[name] for name in ("size", "batch", "epochs", "stops"))
SOURCES = {"shared": None, "partition": tfs.Partition.from_indices(SETUP["clients"])}


def numbered(size):
    """A sample's one feature is its index. Only the first, which others repeat, has class 0."""
    return TensorDataset(torch.arange(size)[:, None].float(), torch.arange(size).clamp(max=1))


def by_name(dataset):
    return StackDataset(**dict(zip(["inputs", "labels"], dataset.tensors, strict=True)))


TRAIN_SET, TEST_SET = numbered(SIZE), numbered(5)


def token_loader(dataset):
    sampler = tfs.DistributedShardSampler(dataset)
    return tfs.ShardLoader(dataset, batch_sampler=tfs.TokenBatchSampler(sampler, *SETUP["budget"]))


def mixed_up(samples):
    """A ``collate_fn`` that draws from NumPy and Python. Spawned workers find it here."""
    inputs, labels = default_collate(samples)
    share, others = np.random.beta(8, 1), random.sample(range(len(inputs)), len(inputs))  # noqa: NPY002
    return {"inputs": share * inputs + (1 - share) * inputs[others], "labels": labels}


def stored(version):
    path = Path(__file__).parents[2] / f"stored/adapter-states-v{version}.json"
    return json.loads(path.read_text())


class Stop(Exception):
    """Ends a run on all ranks before the same step, as a crash would."""


class Model(torch.nn.Module):
    """Predicts class 0 whatever it learns, and notes the batches that it is trained on."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(2))
        self.stop_at, self.batches = stop_at, []

    def forward(self, inputs, labels=None):
        if torch.is_grad_enabled():
            if len(self.batches) == self.stop_at:
                raise Stop
            self.batches.append(inputs[:, 0].long().tolist())
        logits = (0 * self.bias + torch.tensor([1.0, 0.0])).expand(len(inputs), 2)
        if labels is None:
            return logits
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def run(train, checkpoint, stop_at=None):
    """``train(model, checkpoint)`` trains to the end, from the checkpoint if there is one."""
    model, result = Model(stop_at), None
    with contextlib.suppress(Stop):
        result = train(model, FOLDER / checkpoint)
    dist.barrier()
    return {"batches": model.batches, "result": result}


def run_with_stops(name, train, stops):
    """Train to the end in several runs, which stop after these numbers of steps in all."""
    runs, done = [], 0
    for stop in stops:
        runs.append(run(train, name, stop - done))
        done = stop
        if dist.get_rank() == 0:
            copy = shutil.copytree if (FOLDER / name).is_dir() else shutil.copy
            copy(FOLDER / name, FOLDER / f"{name} at {stop}")
        dist.barrier()
    return name, [*runs, run(train, name)]


def error_of(call, *arguments, **options):
    """Return the message with which a call is refused, or ``None``."""
    try:
        call(*arguments, **options)
    except (AttributeError, TypeError, ValueError) as error:
        return str(error)
    return None


def audit(dataset, expected=None):
    return astuple(dataset.report(expected))
