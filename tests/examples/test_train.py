import copy
import re
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchfedshard as tfs


def accuracy(job):
    return float(re.fullmatch(r"test accuracy (\d\.\d{3})", job.stdout.splitlines()[-1])[1])


def label_counts(job):
    """Return the tables before and after the exchange."""
    rows = [row.split() for row in re.findall(r"rank \d+:([ \d]+)\n", job.stdout)]
    return np.split(np.array(rows, dtype=int), 2)


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, []), (3, ["--ddp"])])
def test_trains_on_the_digits(torchrun, repository, ranks, flags):
    preload = None if ranks == 2 else ()  # The README's command starts its ranks anew.
    job = torchrun(ranks, repository / "examples/train.py", *flags, preload=preload)
    assert accuracy(job) >= 0.90
    before, after = label_counts(job)
    assert before.shape == (ranks, 10)
    assert before.sum(axis=0).tolist() == after.sum(axis=0).tolist()
    assert np.array_equal(before, after) == (ranks == 1)


def test_trains_on_fashion_mnist_with_a_planned_exchange(torchrun, repository, fashion_mnist_root):
    flags = ["--dataset=fashion-mnist", "--rounds=2", "--max-moves=600", "--balance"]
    job = torchrun(2, repository / "examples/train.py", f"--root={fashion_mnist_root}", *flags)
    assert accuracy(job) >= 0.75
    before, after = label_counts(job)
    assert before.sum(axis=1).tolist() == after.sum(axis=1).tolist()
    assert 0 < np.maximum(after - before, 0).sum() <= 600


def test_simulation_gives_one_model_at_any_world_size(torchrun, repository, tmp_path):
    for ranks in (1, 2):
        job = torchrun(ranks, repository / "examples/simulate.py", f"--save={tmp_path}/{ranks}.pt")
        assert accuracy(job) >= 0.85
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), torch.load(tmp_path / "2.pt"))


def test_simulation_on_augmented_fashion_mnist(torchrun, repository, fashion_mnist_root):
    options = f"--fashion-mnist={fashion_mnist_root}", "--rounds=3"
    assert accuracy(torchrun(1, repository / "examples/simulate.py", *options)) >= 0.4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_stacked_round_gives_the_weights_of_clients_in_turn(repository, monkeypatch, device):
    monkeypatch.syspath_prepend(repository / "examples")
    example = runpy.run_path(str(repository / "examples/simulate.py"))
    torch.manual_seed(0)
    data = torch.randn(200, 5, device=device), torch.randint(3, (200,), device=device)
    dataset = tfs.ArrayDataset(data)
    schedule = tfs.ClientSchedule(tfs.partition.dirichlet(data[1], 9, alpha=0.5), 6)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(device)
    clients, stack = example["train_clients"](model, schedule.batches(0, dataset, 8, epochs=2))

    assert sorted(clients) == schedule.cohort(0).tolist()
    for turn in schedule.round(0):
        local = copy.deepcopy(model)
        optimizer = torch.optim.SGD(local.parameters(), lr=example["LEARNING_RATE"])
        for epoch in range(2):
            turn.sampler.set_epoch(epoch)
            for inputs, targets in DataLoader(dataset, 8, sampler=turn.sampler):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local(inputs), targets).backward()
                optimizer.step()
        own = {name: values[clients.index(turn.client)] for name, values in stack.items()}
        torch.testing.assert_close(own, dict(local.state_dict()))
    assert example["train_clients"](model, [])[1]["0.bias"].shape == (0, 7)
