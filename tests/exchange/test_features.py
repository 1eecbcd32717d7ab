"""Which members move when ``apply`` is given features."""

import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import torchfedshard as tfs


def one_sender(size, *counts, **options):
    shards = tfs.Partition.from_indices([range(size), *([] for _ in counts)])
    moves = [(0, receiver, 0, count) for receiver, count in enumerate(counts, 1)]
    return tfs.Exchange.from_moves(shards, [0] * size, moves, **options)


def blobs(count, size, width):
    """Far-apart blobs in turn, each of which starts with its centre."""
    generator = np.random.default_rng(0)
    offsets = generator.normal(size=(count, size // 2, width))
    offsets = np.concatenate([np.zeros((count, 1, width)), offsets, -offsets], axis=1)
    return (offsets + 100 * generator.normal(size=(count, 1, width))).reshape(-1, width)


def random_case(seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=900)
    shards = tfs.partition.dirichlet(labels, 4, alpha=1, seed=seed)
    return shards, labels, generator.normal(size=(900, 40)), generator


@pytest.mark.parametrize("width", [5, 100])
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_the_centre_of_each_blob_moves(width, seed):
    after = one_sender(6 * 301, 6).apply(seed=seed, features=blobs(6, 301, width))
    assert after[1].tolist() == list(range(0, 6 * 301, 301))


def test_a_sample_that_is_odd_outside_the_principal_components_is_passed_over():
    spread = np.random.default_rng(0).normal(size=(500, 40))
    rows = np.zeros((1002, 41))
    rows[:1000, :40] = np.concatenate([spread, -spread])
    rows[1000, 40] = 3
    rows[1001, :40] = 0.01
    assert one_sender(1002, 1).apply(features=rows)[1].tolist() == [1001]


def test_every_receiver_gets_samples_from_all_over_the_cluster():
    line = np.random.default_rng(0).permutation(4000)
    _, *arrivals = one_sender(4000, 200, 100, 100).apply(features=line)
    gaps = np.diff(np.sort(line[np.concatenate(arrivals)]))
    assert 3 <= gaps.min() <= gaps.max() <= 25  # At random, they would run from 1 to about 65.
    for members in arrivals:
        eighths = np.bincount(line[members] // 500, minlength=8)
        assert np.abs(eighths - len(members) / 8).max() <= 3


@pytest.mark.parametrize("seed", range(3))
def test_only_the_choice_of_members_changes_and_private_rows_are_not_read(seed):
    shards, labels, features, generator = random_case(seed)
    private = generator.random(900) < 0.3
    features[private] = np.nan
    exchange = tfs.plan_exchange(shards, labels, private=private, pool_size=200)
    after = exchange.apply(seed=seed, features=features)
    assert after == exchange.apply(seed=seed, features=features) != exchange.apply(seed=seed)
    assert after != exchange.apply(seed=seed + 1, features=features)
    assert np.array_equal(after.counts(labels), exchange.apply().counts(labels))
    assert np.array_equal(np.sort(after.indices), np.arange(900))

    owners = np.repeat(np.arange(4), shards.sizes)[np.argsort(shards.indices)]
    staying = private | np.isin(np.arange(900), exchange.pool(seed=seed))
    copied = exchange.apply(seed=seed, features=features, copy=True)
    for old, new, grown in zip(shards, after, copied, strict=True):
        arrivals = new[~np.isin(new, old)]
        assert not staying[arrivals].any()
        assert new.tolist() == [*old[np.isin(old, new)], *arrivals]
        assert grown.tolist() == [*old, *arrivals]
        assert (np.diff(owners[arrivals] * 3 + labels[arrivals]) >= 0).all()


@pytest.mark.parametrize("seed", [None, 5])
def test_a_client_alone_chooses_the_same(seed):
    shards, labels, features, _ = random_case(0)
    exchange = tfs.plan_exchange(shards, labels)
    after = exchange.apply(seed=seed, features=features)
    for client, own in enumerate(shards):
        alone = tfs.Partition.from_indices([range(len(own) * (d == client)) for d in range(4)])
        moves = exchange.moves[exchange.moves[:, 0] == client]
        local = tfs.Exchange.from_moves(alone, labels[own], moves, keys=range(3))
        for sent, new in zip(local.apply(seed=seed, features=features[own]), after, strict=True):
            assert own[sent].tolist() == new[np.isin(new, own)].tolist()


def test_the_number_of_threads_changes_nothing():
    script = """if True:
        import numpy as np, torchfedshard as tfs
        shards = tfs.Partition.from_indices([range(1500), []])
        features = np.random.default_rng(0).random((1500, 784), dtype=np.float32)
        exchange = tfs.Exchange.from_moves(shards, [0] * 1500, [(0, 1, 0, 500)])
        print(exchange.apply(features=features).fingerprint)
    """
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"OPENBLAS_NUM_THREADS": threads}
        )
        for threads in "12"
    }
    assert len(printed) == 1


@pytest.mark.parametrize(
    "features",
    [np.zeros((300, 50)), np.eye(300), np.arange(300) // 290, 2.0 ** np.arange(300)],
    ids=["equal", "equidistant", "two values", "geometric"],
)
@pytest.mark.parametrize("count", [2, 40, 299, 300])
def test_points_that_do_not_cluster(features, count):
    after = one_sender(300, count).apply(features=features)
    assert (len(after[1]), sorted(after.indices)) == (count, list(range(300)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.tolist(),
        lambda rows: rows.astype(np.uint8).reshape(6, 7, 7),
        lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
        lambda rows: rows * 1e200,
        lambda rows: rows * 1e-200,
        lambda rows: rows + 1e12,
    ],
)
def test_any_type_shape_and_scale(convert):
    rows = np.repeat([[0.0], [1], [2], [200], [201], [202]], 49, axis=1)
    assert one_sender(6, 2).apply(features=convert(rows))[1].tolist() == [1, 4]


def test_a_released_pickle_takes_features():
    stored = Path(__file__).parents[1] / "stored" / "exchanges-v1.pickle"
    exchange = pickle.loads(stored.read_bytes())["planned"]
    plain = exchange.apply()
    features = np.arange(plain.indices.max() + 1)
    assert exchange.apply(features=features).sizes.tolist() == plain.sizes.tolist()
    with pytest.raises(ValueError, match="features must"):
        exchange.apply(features=features[:-1])


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (np.zeros((5, 2)), ValueError, r"shape is \(5, 2\), and clusters has 4"),
        (np.zeros((4, 0)), ValueError, r"shape is \(4, 0\)"),
        ([[0], [1, 2], [3], [4]], ValueError, "one row of numbers"),
        (list("abcd"), TypeError, "not a list of <U1"),
        (3.0, TypeError, "not a float"),
        ([0, 1, np.inf, 3], ValueError, r"features\[2\] is not finite"),
    ],
)
def test_bad_features(features, error, message):
    with pytest.raises(error, match=message):
        one_sender(4, 2).apply(features=features)


def test_no_step_on_a_large_cluster_keeps_ctrl_c_waiting():
    size = 1_000_000
    features = np.random.default_rng(0).integers(256, size=(size, 32), dtype=np.uint8)
    shards = tfs.Partition.from_indices([np.arange(size), []])
    exchange = tfs.Exchange.from_moves(shards, np.zeros(size, dtype=int), [(0, 1, 0, 64)])
    handled = []  # In CPU time, which the machine's load does not stretch.
    previous = signal.signal(signal.SIGPROF, lambda *_: handled.append(time.process_time()))
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    try:
        chosen = exchange.apply(features=features)[1]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert len(set(chosen.tolist())) == 64
    assert np.diff(handled).max() < 0.1 * (handled[-1] - handled[0])
