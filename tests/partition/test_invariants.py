"""What holds for every scheme."""

import gzip
import json
import random
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse

from torchfedshard import partition


def from_shares(labels, clients, **options):
    table = np.ones((clients, len(np.unique(labels))))
    return partition.from_counts(labels, table, **options)


def by_rank(labels, clients, **options):
    values = np.unique(labels, return_inverse=True)[1]
    return partition.by_value(values, clients, strictness=0.7, **options)


def multi_hot(labels, clients, **options):
    """Class k has the labels k and k + 1, and the last class has none."""
    keys, codes = np.unique(labels, return_inverse=True)
    by_class = np.eye(len(keys), dtype=bool) | np.eye(len(keys), k=1, dtype=bool)
    rows = sparse.csr_array(by_class[:, :-1])[codes] if len(keys) else []
    return partition.multilabel_dirichlet(rows, clients, alpha=0.3, **options)


def matched(labels, clients, **options):
    shards = partition.sorted_shards(labels, clients, **options)
    return partition.matching(shards, labels, labels, **options)


def alpha_per_class(labels, clients, **options):
    alpha = 1 / np.arange(1, len(np.unique(labels)) + 1)
    return partition.client_dirichlet(labels, clients, alpha=alpha, **options)


def alpha_per_client(labels, clients, **options):
    alpha = 0.3 + 1e-9 * np.arange(clients)  # Unequal, yet no client is favoured.
    return partition.dirichlet(labels, clients, alpha=alpha, **options)


def with_options(scheme, **fixed):
    return lambda labels, clients, **options: scheme(labels, clients, **fixed, **options)


SCHEMES = {
    "iid": partition.iid,
    "dirichlet": with_options(partition.dirichlet, alpha=0.3, min_size=3),
    "self-balancing": with_options(partition.dirichlet, alpha=0.3, self_balancing=True),
    "client_dirichlet": with_options(partition.client_dirichlet, alpha=0.3),
    "sorted_shards": partition.sorted_shards,
    "unbalanced_shards": with_options(
        partition.unbalanced_shards, size_exponent=0, sorted_fraction=0.6
    ),
    "pathological": with_options(partition.pathological, classes_per_client=3),
    "from_counts": from_shares,
    "by_value": by_rank,
    "multilabel_dirichlet": multi_hot,
    "matching": matched,
    "alpha per class": alpha_per_class,
    "alpha per client": alpha_per_client,
}
CODES = np.repeat(np.arange(6), [40, 3, 25, 11, 17, 7])  # Sorted by class, as datasets often are.


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return SCHEMES[request.param]


def assert_exact(shards, num_samples, num_clients):
    assert len(shards) == num_clients
    assert np.array_equal(np.sort(np.concatenate(list(shards))), np.arange(num_samples))
    assert all((np.diff(members) > 0).all() for members in shards)


def test_uses_every_sample_once(scheme):
    rng = np.random.default_rng(0)
    for seed in range(30):
        clients = int(rng.integers(2, 12))
        labels = rng.permutation(np.append(CODES, rng.integers(6, size=rng.integers(200))))
        assert_exact(scheme(labels, clients, seed=seed), len(labels), clients)


def test_follows_its_seed_alone(scheme):
    def global_states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return (
            random.getstate(),
            numpy_state[1].tolist(),
            numpy_state[2],
            torch.get_rng_state().tolist(),
        )

    before = global_states()
    assert scheme(CODES, 5) == scheme(CODES, 5, seed=0)
    assert scheme(CODES, 5, seed=3) == scheme(CODES, np.int8(5), seed=torch.tensor(3))
    seeds = (0, 1, 2**32, 2**63, -1)
    assert len({scheme(CODES, 5, seed=seed) for seed in seeds}) == len(seeds)
    assert global_states() == before


@pytest.mark.parametrize(
    "keys", [range(1, 7), [-1, 0, 5, 10**6, 10**12, 2**62], list("abcdef"), np.arange(6.0)]
)
def test_sees_only_the_order_of_the_labels(scheme, keys):
    assert scheme([keys[code] for code in CODES], 5) == scheme(CODES, 5)


def test_favours_no_client_and_no_sample(scheme):
    runs, clients = 600, 4
    received = np.zeros((runs, clients, len(CODES)))
    for seed in range(runs):
        for client, members in enumerate(scheme(CODES, clients, seed=seed)):
            received[seed, client, members] = 1
    sizes = received.sum(axis=2)
    assert (np.abs(sizes.mean(axis=0) - len(CODES) / clients) < 4 * sizes.std() / runs**0.5).all()
    # Members of one class are interchangeable, wherever they stand.
    first_class = received[:, :, :40].mean(axis=0)
    assert np.abs(first_class - first_class.mean(axis=1, keepdims=True)).max() < 0.09


@pytest.mark.parametrize(
    ("labels", "clients", "seed", "error", "message"),
    [
        ([], 2, 0, ValueError, "empty|samples"),
        (CODES, 0, 0, ValueError, "num_clients|counts"),
        (CODES, 4, 0.5, TypeError, "seed"),
        (CODES, 4, None, TypeError, "seed"),
        (CODES, 4, 2**64, ValueError, "seed"),
    ],
)
def test_refuses_bad_requests(scheme, labels, clients, seed, error, message):
    with pytest.raises(error, match=message):
        scheme(labels, clients, seed=seed)


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of peak memory")
def test_memory_follows_the_samples_not_the_clients(scheme, monkeypatch):
    monkeypatch.setenv("TORCHFEDSHARD_NUM_THREADS", "2")  # Each thread has scratch arrays.
    labels = np.arange(200_000) % (10 if scheme is from_shares else 500)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_resident_bytes()
    tracemalloc.start()
    shards = scheme(labels, 20_000)
    traced = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shards.sizes.sum() == len(labels)
    # These two count the making of their inputs, too. A dense table would take 50 copies.
    copies = 18 if scheme in (multi_hot, matched) else 9
    # tracemalloc misses what C++ allocates, and Linux misses pages that are never touched.
    assert traced < copies * labels.nbytes
    assert peak_resident_bytes() - before < (copies + 7) * labels.nbytes


def test_real_labels(scheme, public_data):
    qmnist = gzip.decompress((public_data / "qmnist/qmnist-train-labels-idx2-int.gz").read_bytes())
    digits = np.frombuffer(qmnist, dtype=">i4", offset=12).reshape(-1, 8)[:, 0]
    with gzip.open(public_data / "places-lt/Places_LT_train.txt.gz", "rt") as lines:
        places = [line.split()[1] for line in lines]
    leaf = json.loads((public_data / "leaf-format/synthetic_1_1_test.json").read_text())
    floats = [y for user in leaf["users"] for y in leaf["user_data"][user]["y"]]
    for labels, clients in ((digits, 100), (places, 200), (floats, 10)):
        assert_exact(scheme(labels, clients), len(labels), clients)


def test_real_writers(public_data):
    qmnist = gzip.decompress((public_data / "qmnist/qmnist-train-labels-idx2-int.gz").read_bytes())
    writers = np.frombuffer(qmnist, dtype=">i4", offset=12).reshape(-1, 8)[:, 2]
    shards = partition.by_id(writers)
    assert_exact(shards, 60_000, 539)
    assert (shards.sizes.min(), shards.sizes.max()) == (19, 131)

    table = np.load(public_data / "niid-bench/femnist-dis.npy")
    labels = np.repeat(np.arange(10), table.sum(axis=0).astype(int))
    assert np.array_equal(partition.from_counts(labels, table).counts(labels), table)
