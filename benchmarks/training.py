"""The loops that the suites ``speed`` and ``gpu`` time, written as a user would."""

import copy
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils.data import DataLoader, TensorDataset

import torchfedshard as tfs
from benchmarks.harness import agree

LEARNING_RATE = 0.05

Samples = tuple[Tensor, Tensor]
Weights = dict[str, Tensor]


def random_samples(size: int, width: int) -> Samples:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(size, width, generator=generator)
    return inputs, torch.randint(10, (size,), generator=generator)


def mlp(*widths: int) -> nn.Module:
    torch.manual_seed(0)
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def next_epoch(loader: tfs.ShardLoader) -> tfs.ShardLoader:
    loader.set_epoch(loader.sampler.epoch + 1)
    return loader


def by_hand(data: Samples, batch_size: int) -> Iterator[Samples]:
    x, y = data
    batches = torch.randperm(len(x), device=x.device).split(batch_size)
    return ((x.index_select(0, rows), y.index_select(0, rows)) for rows in batches)


def check_batches(loader: tfs.ShardLoader, data: Samples) -> None:
    order = torch.tensor(list(copy.copy(loader.sampler)))
    for batch, rows in zip(loader, order.split(loader.batch_size), strict=True):
        same = (a.cpu().equal(b[rows].cpu()) for a, b in zip(batch, data, strict=True))
        agree(all(same), "the batches")


def train_epoch(model: nn.Module, batches: Iterable[Samples]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


class Round:
    """Round 0 of FedAvg with plain SGD, on the device of ``data``."""

    def __init__(self, data: Samples, shards: tfs.Partition, cohort: int, batch_size: int) -> None:
        self.arrays, self.tensors = tfs.ArrayDataset(data), TensorDataset(*data)
        self.sizes, self.schedule = shards.sizes, tfs.ClientSchedule(shards, cohort)
        self.batch_size = batch_size

    def steps(self) -> Iterator[tfs.CohortStep]:
        return self.schedule.batches(0, self.arrays, self.batch_size)

    def loaders(self) -> Iterator[DataLoader[Any]]:
        return map(self.loader, self.schedule.round(0))

    def loader(self, turn: tfs.ClientTurn) -> DataLoader[Any]:
        if self.tensors.tensors[0].is_cpu:
            return DataLoader(self.tensors, self.batch_size, sampler=turn.sampler)
        # A stock loader would index the device once for each sample.
        return tfs.ShardLoader(self.arrays, self.batch_size, sampler=turn.sampler)

    def in_turn(self, model: nn.Module) -> Weights:
        local, start = copy.deepcopy(model), model.state_dict()
        average = {name: torch.zeros_like(value) for name, value in start.items()}
        for turn in self.schedule.round(0):
            local.load_state_dict(start)
            train_epoch(local, self.loader(turn))
            for name, value in local.state_dict().items():
                average[name].add_(value, alpha=turn.weight)
        return average

    def stacked(self, model: nn.Module) -> Weights:
        forward = vmap(lambda weights, inputs: functional_call(model, weights, inputs))
        stack: Weights = {}
        for step in self.steps():
            if not stack:
                sizes, start = self.sizes[step.clients], model.state_dict()
                stack = {k: v.expand(len(sizes), *v.shape).clone() for k, v in start.items()}
            inputs, targets = step.batch
            active = {k: v[: len(step.clients)].detach().requires_grad_() for k, v in stack.items()}
            outputs = forward(active, inputs)
            losses = nn.functional.cross_entropy(outputs.mT, targets, reduction="none")
            loss = ((losses * step.mask).sum(1) / step.mask.sum(1)).sum()
            gradients = torch.autograd.grad(loss, list(active.values()))
            with torch.no_grad():
                for value, gradient in zip(active.values(), gradients, strict=True):
                    value.sub_(gradient, alpha=LEARNING_RATE)
        shares = torch.tensor(sizes / sizes.sum()).to(next(model.parameters()))
        return {name: torch.tensordot(shares, value, 1) for name, value in stack.items()}

    def stacking_agrees(self, model: nn.Module) -> bool:
        pairs = zip(self.stacked(model).values(), self.in_turn(model).values(), strict=True)
        return all(torch.allclose(ours, theirs, atol=1e-4) for ours, theirs in pairs)
