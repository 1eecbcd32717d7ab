"""ShardLoader gathers several batches of arrays at once, and nobody can tell from the batches."""

import contextlib
import copy
import io
import os
import random
import sys
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import torchfedshard as tfs
from torchfedshard import _native

Pair = namedtuple("Pair", "x y")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.is_contiguous() == theirs.is_contiguous()
        assert ours.is_meta or ours.cpu().equal(theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def random_data(rng, size):
    numbers = torch.arange(size * 12.0).view(size, 12)
    columns = [
        numbers,
        np.arange(size),
        numbers.bfloat16(),
        numbers.numpy()[:, ::2],
        numbers.view(size, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        np.arange(size, dtype=">i2"),
        np.arange(size) % 3 == 0,
        np.zeros((size, 0)),
        [f"text {row}" for row in range(size)],
        torch.arange(size * 5_000, dtype=torch.int32).view(size, -1),
    ]
    a, b, c = rng.sample(columns, 3)
    return rng.choice([a, (a, b), (a, b, c), Pair(a, b), {"a": a, "b": (b, c)}])


@pytest.fixture
def gathers(monkeypatch):
    """The number of rows in each native gather of several batches."""
    calls, take_batches = [], _native.take_batches

    def counted(tables, rows, *others):
        calls.append(len(rows))
        return take_batches(tables, rows, *others)

    monkeypatch.setattr(_native, "take_batches", counted)
    return calls


@pytest.mark.parametrize("device", [None, "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_gives_the_batches_of_the_ordinary_path(device, gathers):
    for seed in range(80):
        rng = random.Random(seed)
        size = rng.randint(30, 70)
        data = random_data(rng, size)
        is_plain = rng.random() < 0.5
        dataset = tfs.ArrayDataset(data, batch_transform=None if is_plain else lambda b: {"all": b})
        if rng.random() < 0.3:
            dataset = Subset(Subset(dataset, range(-1, -size, -1)), rng.sample(range(25), 25))
        if rng.random() < 0.3 and is_plain:
            dataset = dataset + tfs.ArrayDataset(data) + Subset(dataset, [])
        options = {"drop_last": rng.random() < 0.5, "dtype": rng.choice([None, torch.float16])}
        if type(dataset[0]) is tuple and rng.random() < 0.5:
            options["columns"] = [1]
        ranks, tail = rng.randint(1, 3), rng.choice(["repeat", "drop", "uneven"])
        sampler = tfs.DistributedShardSampler(dataset, ranks, ranks - 1, tail=tail, seed=seed)
        batch_size = rng.randint(1, 8)
        expected = list(tfs.make_loader(dataset, batch_size, sampler=list(sampler), **options))
        gathers.clear()
        loader = tfs.ShardLoader(dataset, batch_size, sampler=sampler, device=device, **options)
        assert_same(list(loader), expected)
        assert sum(gathers) == min(len(sampler), len(expected) * batch_size)


@pytest.mark.parametrize(
    "other",
    [np.arange(5, 9), np.arange(5, 9, dtype=np.float32), np.zeros((4, 2), int), list("abcd")],
)
@pytest.mark.parametrize("wrapped", [lambda each: each, tfs.AuditedDataset])
def test_a_concatenation_gives_what_a_stock_loader_does(other, wrapped):
    def outcome(make):
        dataset = wrapped(tfs.ArrayDataset(np.arange(4)) + tfs.ArrayDataset(other))
        batches = iter(make(dataset, 3, shuffle=False))
        found = [next(batches)]
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            found.append(next(batches))
        return [*found, *batches]

    assert_same(outcome(tfs.ShardLoader), outcome(DataLoader))


def test_a_few_rows_of_a_long_subset():
    subset = Subset(tfs.ArrayDataset(np.arange(1_000)), list(range(999, -1, -1)))
    sampler = tfs.DistributedShardSampler(subset, 100, 0, shuffle=False)
    (batch,) = tfs.ShardLoader(subset, 16, sampler=sampler)
    assert batch.tolist() == list(range(999, 0, -100))


def test_token_batches_take_the_fast_path(gathers):
    tokens = tfs.TokenBatchSampler(tfs.DistributedShardSampler(90), np.arange(90) % 9 + 1, 20)
    batches = tfs.ShardLoader(tfs.ArrayDataset(np.arange(90)), batch_sampler=tokens)
    expected = [list(batch) for batch in copy.deepcopy(tokens)]
    assert [batch.tolist() for batch in batches] == expected
    assert sum(gathers) == 90


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize(("width", "batch_size"), [(1, 2), (2**18, 10), (2**18, 110)])
def test_what_is_read_ahead_is_bounded(device, width, batch_size, gathers):
    size = 3_000 if width == 1 else 220
    dataset = tfs.ArrayDataset(np.zeros((size, width), np.uint8))
    batches = iter(tfs.ShardLoader(dataset, batch_size, device=device))
    next(batches)
    assert sum(gathers) * width <= (2 if device else 1) * max(8 * 2**20, batch_size * width)
    assert max(gathers) <= 1024 * batch_size
    assert 1 + sum(1 for _ in batches) == size // batch_size
    assert sum(gathers) == size


@pytest.mark.parametrize("width", [4, 4_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_are_kept_changed_and_saved_alone(width, dtype):
    x = torch.rand(240, width).to(dtype)
    loader, original = tfs.ShardLoader(tfs.ArrayDataset(x), 8, shuffle=False), x.clone()
    kept = list(loader)[::2]
    for _ in range(2):  # These passes use the memory of the batches that were not kept.
        for batch, rows in zip(loader, original.split(8), strict=True):
            assert batch.equal(rows)
            batch.zero_()
    assert_same(kept, list(original.split(8)[::2]))
    assert x.equal(original)
    files = io.BytesIO(), io.BytesIO()
    torch.save(kept[1], files[0]), torch.save(kept[1].clone(), files[1])
    assert files[0].tell() == files[1].tell()


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_seeded_program_draws_the_same_numbers(own_generator, device):
    def program(make, **options):
        torch.manual_seed(0)
        generator, log = torch.Generator().manual_seed(1) if own_generator else None, []

        def noted(batch):
            log.append((batch.tolist(), torch.rand(()).item()))
            return batch

        dataset = tfs.ArrayDataset(np.arange(12), batch_transform=noted)
        loader = make(dataset, 4, generator=generator, **options)
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for _ in loader:
                log.append((torch.rand(()).item(), torch.rand((), generator=generator).item()))
        return log

    assert program(tfs.ShardLoader, device=device) == program(
        tfs.make_loader, collate_fn=torch.stack
    )


@pytest.mark.parametrize("device", [None, "meta"])
def test_the_state_ignores_what_was_read_ahead(device):
    dataset = tfs.ArrayDataset(np.arange(40))
    loader = tfs.ShardLoader(dataset, 4, seed=1, device=device)
    resumed = tfs.ShardLoader(dataset, 4)
    list(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(tfs.make_loader(dataset, 4, seed=1))[3:])


def outcomes(loader):
    batches, seen = iter(loader), []
    while True:
        try:
            seen.append(next(batches).tolist())
        except StopIteration:
            return seen
        except (IndexError, ZeroDivisionError, MemoryError, KeyboardInterrupt) as error:
            seen.append(type(error))


def test_a_failure_costs_only_its_own_batch():
    fails = tfs.ArrayDataset(np.arange(3), batch_transform=lambda b: b + 0 // (b.item() - 1))
    outside = Subset(tfs.ArrayDataset(np.arange(3)), [0, 3, 2])
    assert outcomes(tfs.ShardLoader(fails, 1, train=False)) == [[0], ZeroDivisionError, [2]]
    assert outcomes(tfs.ShardLoader(outside, 1, train=False)) == [[0], IndexError, [2]]


@pytest.mark.parametrize(
    ("error", "raised"), [(MemoryError, []), (KeyboardInterrupt, [KeyboardInterrupt])]
)
def test_the_epoch_goes_on_after_a_gather_has_failed(monkeypatch, error, raised):
    def fails_once(*arguments):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(_native, "take_batches", fails_once)
    loader = tfs.ShardLoader(tfs.ArrayDataset(np.arange(3)), 1, train=False)
    assert outcomes(loader) == [*raised, [0], [1], [2]]


class Doubled(tfs.ArrayDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) * 2


def test_what_it_cannot_serve_takes_the_ordinary_path(gathers):
    x = torch.arange(4.0)
    assert next(iter(tfs.ShardLoader(Doubled(x), 2, train=False))).tolist() == [0, 2]
    assert next(iter(tfs.ShardLoader(tfs.ArrayDataset(x), 2, collate_fn=len))) == 2
    learned = x.clone().requires_grad_()
    batches = iter(tfs.ShardLoader(tfs.ArrayDataset(learned), 2, train=False))
    next(batches).sum().backward()
    learned.data += 10
    assert (next(batches).tolist(), learned.grad.tolist()) == ([12, 13], [1, 1, 0, 0])
    assert gathers == []


def test_arrays_that_move_to_shared_memory_in_mid_epoch():
    x = torch.arange(3_000)
    batches = iter(tfs.ShardLoader(tfs.ArrayDataset(x), 1, train=False))
    first = next(batches)
    x.share_memory_()
    assert torch.cat([first, *batches]).equal(torch.arange(3_000))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has sched_getaffinity")
def test_the_gather_leaves_the_callers_cpus_alone(monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "4")
    cpus, x = os.sched_getaffinity(0), np.arange(2**19).reshape(512, -1)
    for _ in range(20):
        (batch,) = tfs.ShardLoader(tfs.ArrayDataset(x), 512, train=False)
        assert np.array_equal(batch, x)
    assert os.sched_getaffinity(0) == cpus
