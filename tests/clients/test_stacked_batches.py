"""schedule.batches: a cohort's turns side by side."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import torchfedshard as tfs

SIZE = 300
X, NAMES = torch.arange(SIZE * 2.0).view(SIZE, 2), [f"n{row}" for row in range(SIZE)]
ARRAYS = tfs.ArrayDataset({"x": X, "more": (np.arange(SIZE), NAMES)})
DATASETS = {
    "arrays": ARRAYS,
    "subset": Subset(ARRAYS, range(SIZE)[::-1]),
    "transform": tfs.ArrayDataset(
        ARRAYS.data, batch_transform=lambda b: b | {"x": b["x"].cumsum(0)}
    ),
    "list": [{"x": X[row], "more": (row, NAMES[row])} for row in range(SIZE)],
}
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def random_schedule(rng):
    members = [rng.sample(range(SIZE), rng.choice([0, 1, 4, 8, 9, 23])) for _ in range(11)]
    shards = tfs.Partition.from_indices([*members, [SIZE - 1]], allow_overlap=True)
    ranks = rng.randint(1, 3)
    return tfs.ClientSchedule(
        rng.choice([shards, lambda r: shards]),
        num_replicas=ranks,
        rank=rng.randrange(ranks),
        seed=rng.randrange(99),
        balance=rng.choice([None, np.arange(SIZE) % 7 == 0]),
        **rng.choice([{"clients_per_round": 6}, {"rate": 0.2}]),
        samples_per_turn=rng.choice([None, None, 6]),
    )


@pytest.mark.parametrize("device", [None, CUDA])
@pytest.mark.parametrize("kind", DATASETS)
def test_each_client_gets_the_batches_of_its_sampler(kind, device):
    for seed in range(25):
        rng, dataset = random.Random(seed), DATASETS[kind]
        schedule, size, epochs = random_schedule(rng), rng.choice([1, 4, 30]), rng.randint(1, 3)
        expected, lengths = {}, {}
        for turn in schedule.round(seed):
            lengths[turn.client] = len(turn.sampler)
            for epoch in range(epochs):
                turn.sampler.set_epoch(epoch)
                for batch in tfs.ShardLoader(dataset, size, sampler=turn.sampler, drop_last=False):
                    columns = batch["x"].tolist(), batch["more"][0].tolist(), list(batch["more"][1])
                    expected.setdefault(turn.client, []).append(columns)

        longest_first, found = sorted(lengths, key=lambda client: -lengths[client]), {}
        for step in schedule.batches(seed, dataset, size, epochs=epochs, device=device):
            count = len(step.clients)
            assert step.clients.tolist() == longest_first[:count]
            assert (step.batch["x"].shape, step.mask.shape) == ((count, size, 2), (count, size))
            assert (step.mask.dtype, step.mask.device) == (torch.bool, step.batch["x"].device)
            columns = (
                step.batch["x"].tolist(),
                step.batch["more"][0].tolist(),
                step.batch["more"][1],
            )
            for client, mask, *parts in zip(
                step.clients, step.mask.tolist(), *columns, strict=True
            ):
                real = sum(mask)
                assert mask == [True] * real + [False] * (size - real)
                assert all(part[real:] == part[:1] * (size - real) for part in parts)
                found.setdefault(client, []).append(tuple(part[:real] for part in parts))
        assert found == expected


def test_a_large_client_gets_its_samplers_order():
    schedule = tfs.ClientSchedule(tfs.partition.iid(40_000, 2), 2)
    (step,) = schedule.batches(1, tfs.ArrayDataset(np.arange(40_000)), 20_000)
    assert step.batch.tolist() == [list(turn.sampler) for turn in schedule.round(1)]


def test_padding_is_not_read_from_the_dataset():
    dataset = tfs.AuditedDataset(tfs.ArrayDataset(X[:10]))
    list(tfs.ClientSchedule(tfs.partition.iid(10, 3), 3).batches(0, dataset, 8))
    assert dataset.report().once == 10


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_steps_arrive_on_the_device_and_each_has_its_own_memory(device):
    schedule = tfs.ClientSchedule(tfs.Partition.from_indices([range(3), range(3, 10)]), 2)
    for dataset, asked in (
        (tfs.ArrayDataset((X,)), device),
        (TensorDataset(X), device),
        (tfs.ArrayDataset((X.to(device),)), None),
        (TensorDataset(X.to(device)), None),
    ):
        steps = list(schedule.batches(0, dataset, 4, device=asked))
        assert [step.batch[0].shape for step in steps] == [(2, 4, 2), (1, 4, 2)]
        for tensor in (each for step in steps for each in (*step.batch, step.mask)):
            assert tensor.device.type == device
            assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"r": -1}, ValueError, "^round must be at least 0"),
        ({"batch_size": 0}, ValueError, "^batch_size must be at least 1"),
        ({"epochs": 0}, ValueError, "^epochs must be at least 1"),
        ({"device": "gpu"}, ValueError, "^device must be"),
        ({"dataset": range(3)}, ValueError, "dataset has 3 samples.*the index 3"),
        ({"dataset": iter(range(4))}, TypeError, "map-style"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(options, error, message):
    schedule = tfs.ClientSchedule(tfs.partition.iid(4, 2), 2)
    with pytest.raises(error, match=message):
        schedule.batches(**{"r": 0, "dataset": range(4), "batch_size": 2} | options)


@pytest.mark.parametrize("make", [torch.ones, lambda length: [0] * length])
@pytest.mark.parametrize("lengths", [[1, 2, 1, 1], [1, 1, 2, 2]])
def test_ragged_samples_are_named(lengths, make):
    schedule = tfs.ClientSchedule(tfs.Partition.from_indices([[0, 1], [2, 3]]), 2)
    with pytest.raises(ValueError, match=r"ragged.*schedule\.round"):
        next(schedule.batches(0, list(map(make, lengths)), 2))
