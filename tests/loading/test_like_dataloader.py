"""ShardLoader beside a stock DataLoader, argument by argument.

Where the two differ, docs/loader.md has a row in its table.
"""

import inspect
import os
import pickle
import signal
import time
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import torchfedshard as tfs

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]


class Rows:
    """Takes an index, a list of them or a name, and notes the type of what it was given."""

    shift = 0

    def __len__(self):
        return 10

    def __getitem__(self, key):
        number = np.array(len(key) if isinstance(key, str) else key) + self.shift
        return {"x": number, "pair": (0.5, type(key).__name__)}


class InBulk(Rows):
    def __getitems__(self, keys):
        return [(key, len(keys), type(keys).__name__) for key in keys]


def shift_rows(worker_id):
    info = get_worker_info()
    assert (type(info.dataset), info.id) == (Rows, worker_id)
    info.dataset.shift = 100 * (1 + worker_id)


def seeded(kind, *arguments):
    return kind(*arguments, generator=torch.Generator().manual_seed(0))


# Each case is a function, since a sampler may have a state.
CASES = {
    "dataset": lambda: {"dataset": InBulk(), "batch_size": 4},
    "dataset of tensors": lambda: {"dataset": TensorDataset(torch.rand(0, 2)), "batch_size": 4},
    "dataset that is empty": lambda: {"dataset": [], "batch_size": 4},
    "batch_size by default": dict,
    "batch_size": lambda: {"batch_size": 4},
    "batch_size beyond the dataset": lambda: {"batch_size": 11},
    "batch_size None": lambda: {"batch_size": None},
    "batch_size None, arrays": lambda: {"batch_size": None, "dataset": tfs.ArrayDataset(np.eye(3))},
    "batch_size None, bulk": lambda: {"batch_size": None, "dataset": InBulk()},
    "batch_size None, collate_fn": lambda: {"batch_size": None, "collate_fn": str},
    "batch_size None, workers": lambda: {
        "batch_size": None,
        "num_workers": 1,
        "worker_init_fn": shift_rows,
    },
    "batch_size None, lists": lambda: {"batch_size": None, "sampler": [[3, 1], [2]]},
    "batch_size None, our batches": lambda: {
        "batch_size": None,
        "sampler": BatchSampler(tfs.DistributedShardSampler(10, shuffle=False), 4, False),
    },
    "sampler": lambda: {"batch_size": 2, "sampler": [9, 0, 0]},
    "sampler of names": lambda: {"batch_size": 2, "sampler": ["a", "bcd", "ef"]},
    "sampler that is empty": lambda: {"sampler": []},
    "sampler that shuffles": lambda: {"batch_size": 4, "sampler": seeded(RandomSampler, Rows())},
    "sampler with weights": lambda: {"sampler": seeded(WeightedRandomSampler, [1, 0, 5], 6)},
    "batch_sampler": lambda: {"batch_sampler": [[1, 2, 3], [0]]},
    "num_workers": lambda: {"batch_size": 3, "num_workers": 2},
    "collate_fn": lambda: {"batch_size": 4, "collate_fn": str},
    "collate_fn of torch": lambda: {"batch_size": 4, "collate_fn": default_collate},
    "pin_memory": lambda: {"batch_size": 4, "pin_memory": True},
    "pin_memory_device": lambda: {"batch_size": 4, "pin_memory": True, "pin_memory_device": "cuda"},
    "drop_last": lambda: {"batch_size": 4, "drop_last": True},
    "drop_last of all": lambda: {"batch_size": 11, "drop_last": True},
    "timeout": lambda: {"batch_size": 4, "num_workers": 1, "timeout": 60},
    "worker_init_fn": lambda: {"batch_size": 3, "num_workers": 2, "worker_init_fn": shift_rows},
    "multiprocessing_context": lambda: {"num_workers": 1, "multiprocessing_context": "fork"},
    "generator": lambda: {"batch_size": 4, "generator": torch.default_generator},
    "prefetch_factor": lambda: {"batch_size": 2, "num_workers": 1, "prefetch_factor": 1},
    "persistent_workers": lambda: {"batch_size": 4, "num_workers": 1, "persistent_workers": True},
    "in_order": lambda: {"batch_size": 4, "num_workers": 1, "in_order": False},
    "shuffle": lambda: {"batch_size": 4, "shuffle": 0},
}
STOCK_ARGUMENTS = list(inspect.signature(DataLoader).parameters)


def both(case):
    return [
        kind(**{"dataset": Rows(), "shuffle": False} | case())
        for kind in (tfs.ShardLoader, DataLoader)
    ]


def read(batches):
    return [index for batch in batches for index in batch.tolist()]


def test_every_argument_has_a_case_and_the_same_place():
    assert {name.split()[0] for name in CASES} == set(STOCK_ARGUMENTS)

    def positional(kind):
        parameters = inspect.signature(kind).parameters.values()
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert positional(tfs.ShardLoader) == positional(DataLoader)
    for make in (tfs.ShardLoader, tfs.make_loader):
        assert read(make(range(50), 5, False)) == sorted(shuffled := read(make(range(50), 5, True)))
        assert shuffled != sorted(shuffled)


@pytest.mark.parametrize("name", CASES)
def test_the_batches_and_the_attributes_are_the_same(name):
    ours, stock = both(CASES[name])
    assert len(ours) == len(iter(ours)) == len(stock)
    for _ in range(2):
        assert repr(list(ours)) == repr(list(stock))
    for attribute in set(STOCK_ARGUMENTS) - {"dataset", "shuffle", "sampler", "batch_sampler"}:
        assert getattr(ours, attribute) == getattr(stock, attribute), attribute
    assert type(ours.batch_sampler) is type(stock.batch_sampler)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "teleport"},
    ],
    ids=str,
)
def test_both_refuse_the_same_arguments(options):
    for kind in (tfs.ShardLoader, DataLoader):
        with pytest.raises(ValueError, match="|".join(options)):
            kind(Rows(), **options)


def test_both_follow_what_a_script_changes_between_passes():
    passes = []
    for kind in (tfs.ShardLoader, DataLoader):
        subset = Subset(range(100), [1, 2, 3])
        loader, seen = kind(subset, 2, shuffle=False), []
        for indices, batch_size in [([1, 2, 3], 2), ([], 2), (range(50, 57), 2), ([9, 8, 7], 1)]:
            subset.indices, loader.batch_sampler.batch_size = indices, batch_size
            seen.append((len(loader), len(loader.sampler), repr(list(loader))))
        loader.collate_fn = sum
        passes.append([*seen, list(loader)])
        with pytest.raises(ValueError, match="should not be set"):
            loader.batch_size = 3
    assert passes[0] == passes[1]


def test_a_shuffled_subset_that_changes_is_read_whole_and_resumes():
    subset = Subset(range(100), range(10))
    loader = tfs.ShardLoader(subset, 4)
    for indices in (range(10), range(40, 90), range(20, 33)):
        subset.indices = indices
        assert sorted(read(loader)) == list(indices)
    batches, resumed = iter(loader), tfs.ShardLoader(subset, 4)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert read(resumed) == read(batches)


def test_a_dataset_that_grows_within_a_pass_is_read_to_its_old_end():
    dataset, seen = list(range(40_000)), []
    for batch in tfs.ShardLoader(dataset, 1_000):
        dataset.append(-1)
        seen += batch.tolist()
    assert sorted(seen) == list(range(40_000))


@pytest.mark.parametrize("sampler", [None, tfs.DistributedShardSampler(3, 2, 0, tail="uneven")])
def test_a_client_smaller_than_a_batch_has_no_batches_under_drop_last(sampler):
    loader = tfs.ShardLoader(range(3), 4, sampler=sampler, drop_last=True)
    assert (len(loader), list(loader), list(loader)) == (0, [], [])
    loader.load_state_dict(loader.state_dict())


def test_an_empty_client_has_no_batches_when_it_is_shuffled():
    loader = tfs.ShardLoader(Subset(range(9), []), 4, shuffle=True)
    assert (len(loader), list(loader), list(loader)) == (0, [], [])
    loader.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("batched", [False, True])
def test_a_loader_with_batch_size_none_resumes(batched):
    def build():
        sampler = BatchSampler(tfs.DistributedShardSampler(10), 3, False) if batched else None
        return tfs.ShardLoader(Rows(), None, sampler=sampler)

    loader, resumed = build(), build()
    items = iter(loader)
    next(items), next(items)
    resumed.load_state_dict(loader.state_dict())
    assert repr(list(resumed)) == repr(rest := list(items))
    assert len(rest) == (2 if batched else 8)


def process_id(_):
    return os.getpid()


def with_persistent_workers(dataset):
    return tfs.ShardLoader(dataset, 2, num_workers=1, persistent_workers=True)


def test_a_loader_with_persistent_workers_can_be_pickled_in_mid_pass():
    loader = with_persistent_workers(range(12))
    batches = loader.forever()
    next(batches), next(batches)
    duplicate = pickle.loads(pickle.dumps(loader))
    assert read(islice(duplicate.forever(), 8)) == read(islice(batches, 8))


def test_a_new_pass_replaces_persistent_workers_of_which_one_was_killed():
    loader = with_persistent_workers(tfs.TransformedDataset(range(4), process_id))
    (worker,) = set(read(loader) + read(loader))
    with suppress(RuntimeError):  # torch raises it from its handler for SIGCHLD.
        os.kill(worker, signal.SIGKILL)
        time.sleep(60)
    (replacement,) = set(read(loader) + read(loader))
    assert replacement != worker
