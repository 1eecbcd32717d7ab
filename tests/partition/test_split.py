"""Holding out samples without leaks: groups, shared samples, tiny clients and two sets."""

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard import Partition, partition

RNG = np.random.default_rng(0)
PATIENTS = RNG.integers(900, size=6_000)
LABELS = PATIENTS % 10

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("fraction", [0, 0.2, 0.5, 1])
@pytest.mark.parametrize("labels", [None, LABELS])
def test_a_group_falls_on_one_side_on_all_clients(fraction, labels):
    shards = partition.iid(6_000, 4)
    rest, held = shards.split(fraction, labels=labels, groups=PATIENTS.astype(str))
    assert not set(PATIENTS[rest.indices]) & set(PATIENTS[held.indices])
    for whole, kept, out in zip(shards, rest, held, strict=True):
        is_out = np.isin(whole, out)
        assert (whole[is_out].tolist(), whole[~is_out].tolist()) == (out.tolist(), kept.tolist())
    assert np.abs(held.sizes / shards.sizes - fraction).max() <= (0.04 if 0 < fraction < 1 else 0)


def test_each_client_and_label_is_within_one_group_of_its_share():
    shards, largest = partition.by_id(PATIENTS, 3), np.bincount(PATIENTS).max()
    held = shards.split(0.3, groups=PATIENTS)[1]
    assert np.abs(held.sizes - 0.3 * shards.sizes).max() < largest
    held = shards.split(0.3, groups=PATIENTS, labels=LABELS)[1]
    assert np.abs(held.counts(LABELS) - 0.3 * shards.counts(LABELS)).max() < largest
    held = shards.split(0.3, groups=np.arange(6_000), labels=LABELS)[1]
    assert np.abs(held.counts(LABELS) - 0.3 * shards.counts(LABELS)).max() < 1
    assert np.abs(held.sizes - 0.3 * shards.sizes).max() < 1


def test_whole_clients_are_held_out_fairly():
    ids = np.repeat(np.arange(20), np.arange(1, 21))
    shards = partition.by_id(ids)
    chosen = np.array([shards.split(0.25, groups=ids, seed=s)[1].sizes > 0 for s in range(400)])
    assert (chosen.sum(axis=1) == 5).all()
    assert np.abs(chosen.mean(axis=0) - 0.25).max() < 0.08
    assert len(np.unique(chosen, axis=0)) > 350


def test_groups_are_checked():
    assert Partition.from_indices([[]]).split(0.5, groups=[], labels=[])[1].sizes.tolist() == [0]
    with pytest.raises(ValueError, match="groups has 2 entries"):
        partition.iid(5, 2).split(0.5, groups=[0, 1])


@pytest.mark.parametrize("labels", [None, LABELS])
def test_a_copied_sample_falls_on_one_side_for_all_its_holders(labels):
    shards = partition.dirichlet(LABELS, 5, alpha=0.5)
    exchange = tfs.Exchange.from_transition(shards, LABELS, np.full((5, 10, 5), 0.2))
    copied = exchange.apply(copy=True)
    rest, held = copied.split(0.2, labels=labels)
    assert not np.isin(held.indices, rest.indices).any()
    assert np.array_equal(rest.sizes + held.sizes, copied.sizes)
    assert np.abs(held.sizes / copied.sizes - 0.2).max() < 0.03

    rest, held = copied.split(0.2, labels=labels, allow_overlap=True)
    assert np.isin(held.indices, rest.indices).any()
    assert np.abs(held.sizes - 0.2 * copied.sizes).max() < 1


@pytest.mark.parametrize("seed", range(4))
def test_a_sample_that_one_client_lists_twice_is_for_training(seed):
    twice = Partition.from_indices([[2**40, 2**40]], allow_overlap=True)
    assert twice.split(0.5, seed=seed)[0] == twice


@pytest.mark.parametrize("fraction", [0.01, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("labels", [None, LABELS])
def test_two_samples_give_a_client_both_sides(fraction, labels):
    sizes = np.arange(1_000) % 7
    shards = Partition.from_indices(np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1]))
    rest, held = shards.split(fraction, labels=labels)
    assert np.array_equal(rest.sizes + held.sizes, sizes)
    assert np.array_equal(rest.sizes > 0, sizes > 0)
    assert np.array_equal(held.sizes > 0, sizes > 1)
    assert np.abs(held.sizes - fraction * sizes).max() < 1


def test_any_sample_of_a_small_client_may_be_held_out():
    shards = Partition.from_indices(np.arange(4_000).reshape(-1, 4))
    assert np.bincount(shards.split(0.01)[1].indices % 4) == pytest.approx([250] * 4, abs=50)


@pytest.mark.parametrize("fraction", [0.1, 0.9])
def test_small_clients_that_share_samples_get_both_sides_without_a_leak(fraction):
    lists = [[3 * n, 3 * n + 1, 3 * n + 2, 3 * n + 3] for n in range(100)] + [[0], [4], [5]]
    rest, held = Partition.from_indices(lists, allow_overlap=True).split(fraction)
    assert not np.isin(held.indices, rest.indices).any()
    assert rest.sizes.all()
    assert held.sizes[:100].all()


def test_the_manual_keeps_an_id_on_one_client_in_two_sets(repository):
    page = (repository / "docs/partitions.md").read_text()
    block = next(text for text in page.split("```") if "both = " in text).removeprefix("python")
    train_ids, test_ids = PATIENTS[:5_000], PATIENTS[5_000:]
    namespace = {"np": np, "tfs": tfs, "train_ids": train_ids, "test_ids": test_ids}
    exec(block, namespace)
    train, test = namespace["train"].owners(5_000), namespace["test"].owners(1_000)
    pairs = {*zip(train_ids, train, strict=True), *zip(test_ids, test, strict=True)}
    assert len(pairs) == len(set(PATIENTS))
    assert {client for _, client in pairs} == set(range(10))
