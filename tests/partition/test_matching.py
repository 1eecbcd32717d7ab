"""A second set, split to follow the first."""

import gzip

import numpy as np
import pytest

from torchfedshard import Partition, partition

TRAIN, TEST = np.arange(6_000) % 10, np.arange(1_200) % 10


def distances(train, labels, test, test_labels):
    """Return the total variation between each client's two mixes."""
    keys = np.union1d(labels, test_labels)
    mixes = []
    for shards, values in ((train, labels), (test, test_labels)):
        table = np.zeros((len(shards), len(keys)))
        table[:, np.searchsorted(keys, np.unique(values))] = shards.counts(values)
        mixes.append(table / shards.sizes[:, None])
    return np.abs(mixes[0] - mixes[1]).sum(axis=1) / 2


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_the_table_is_scaled_and_rounded(alpha):
    train = partition.dirichlet(TRAIN, 30, alpha=alpha, min_size=10)
    test = partition.matching(train, TRAIN, TEST)
    assert np.abs(test.counts(TEST) - train.counts(TRAIN) / 5).max() < 1
    assert np.abs(test.sizes - train.sizes / 5).max() < 3
    assert test.sizes.sum() > 1_190
    same = partition.matching(train, TRAIN, TRAIN[::-1])
    assert np.array_equal(same.counts(TRAIN[::-1]), train.counts(TRAIN))


def test_samples_stay_unused_where_they_would_spoil_the_mixes():
    train = partition.sorted_shards(TRAIN, 10)
    lopsided = np.concatenate([TEST, np.full(5_000, 3), np.full(70, 99)])
    test = partition.matching(train, TRAIN, lopsided)
    assert test.sizes.tolist() == [120] * 10
    assert distances(train, TRAIN, test, lopsided).max() == 0


@pytest.mark.parametrize("left", [0, 1])
def test_one_scarce_class_does_not_shrink_every_client(left):
    train = partition.iid(TRAIN, 20)
    scarce = np.append(TEST[TEST != 4], np.full(left, 4))
    test = partition.matching(train, TRAIN, scarce)
    assert test.sizes.min() > 45
    assert distances(train, TRAIN, test, scarce).mean() < 0.12  # The class itself is 0.1.


def test_min_size_takes_a_clients_own_classes_first():
    labels = ["a"] * 1_000 + ["b"] * 1_000 + ["gone"]
    train = Partition.from_indices([range(999), [999], range(1_000, 2_000), [2_000], []])
    other = ["a"] * 20 + ["b"] * 20
    test = partition.matching(train, labels, other, min_size=3)
    assert test.sizes[[1, 3, 4]].tolist() == [3, 3, 3]
    assert (test.counts(other)[:3] > 0).tolist() == [[True, False], [True, False], [False, True]]
    assert partition.matching(train, labels, other, min_size=0).sizes[3:].tolist() == [0, 0]
    assert partition.matching(train, labels, other, min_size=8).sizes.tolist() == [8] * 5


def test_no_sample_is_shared_and_min_size_holds_for_any_input():
    rng = np.random.default_rng(0)
    for seed in range(200):
        clients, classes = rng.integers(1, 15, size=2)
        labels, other = (
            np.append(rng.choice(classes, size, p=rng.dirichlet(np.full(classes, 0.5))), 0)
            for size in rng.integers(15, 200, size=2)
        )
        train = partition.dirichlet(labels, clients, alpha=0.2, min_size=0, seed=seed)
        min_size = rng.integers(len(other) // clients + 1)
        test = partition.matching(train, labels, other, min_size=min_size, seed=seed)
        assert len(test) == clients
        assert test.sizes.min() >= min_size
        assert (test.owners(len(other)) >= 0).sum() == test.sizes.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"p": [[0]]}, "p must be a Partition"),
        ({"labels": TEST}, "labels has 1200 entries"),
        ({"other_labels": TEST.astype(str)}, "name the classes alike"),
        ({"other_labels": []}, "other_labels is empty"),
        ({"min_size": 241}, "needs 1205 samples.*lower min_size"),
        ({"min_size": -1}, "min_size must be at least 0"),
    ],
)
def test_bad_requests(changes, message):
    arguments = {"p": partition.iid(TRAIN, 5), "labels": TRAIN, "other_labels": TEST}
    with pytest.raises((TypeError, ValueError), match=message):
        partition.matching(**arguments | changes)


def test_real_digits(public_data):
    qmnist = gzip.decompress((public_data / "qmnist/qmnist-train-labels-idx2-int.gz").read_bytes())
    table = np.frombuffer(qmnist, dtype=">i4", offset=12).reshape(-1, 8)
    labels, other = table[:50_000, 0], table[50_000:, 0]
    for train in (
        *(partition.dirichlet(labels, 40, alpha=alpha) for alpha in (0.1, 0.5, 10)),
        partition.client_dirichlet(labels, 40, alpha=0.1),
        partition.sorted_shards(labels, 40),
        partition.by_id(table[:50_000, 2], 40),
    ):
        test = partition.matching(train, labels, other)
        assert distances(train, labels, test, other).mean() < 0.03
        assert np.abs(test.sizes - train.sizes * test.sizes.sum() / 50_000).max() < 4
        assert test.sizes.sum() > 9_000
