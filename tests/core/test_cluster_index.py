import gc
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchfedshard as tfs
from torchfedshard import ClusterIndex

SIZE = 700_001  # Enough for five threads.


def make_labels(kind):
    rng = np.random.default_rng(1)
    small = rng.integers(10, size=SIZE)
    return {
        "few": lambda: small,
        "sorted": lambda: np.sort(small),
        "one": lambda: small * 0,
        "many": lambda: rng.integers(-50_000, 50_000, size=SIZE).astype(np.int32),
        "a near outlier": lambda: np.where(np.arange(SIZE) == 12_345, 5_000, small),
        "a far outlier": lambda: np.where(np.arange(SIZE) == 12_345, -(10**15), small),
        "sparse": lambda: rng.integers(-(2**63), 2**63 - 1, size=3_000)[small * 299 + small[::-1]],
        "all distinct": lambda: rng.integers(2**64 - 1, size=SIZE, dtype=np.uint64),
        "strings": lambda: np.array([f"class {i}" for i in range(10)])[small],
    }[kind]()


@pytest.mark.parametrize(
    "kind",
    [
        "few",
        "sorted",
        "one",
        "many",
        "a near outlier",
        "a far outlier",
        "sparse",
        "all distinct",
        "strings",
    ],
)
def test_equals_a_stable_sort_at_every_thread_count(kind):
    labels = make_labels(kind)
    keys, counts = np.unique(labels, return_counts=True)
    order, ends = np.argsort(labels, kind="stable"), np.cumsum(counts)
    for threads in (1, 2, 5):
        index = tfs.ClusterIndex(labels, num_threads=threads)
        assert np.array_equal(index.keys, keys)
        assert np.array_equal(index.counts, counts)
        for k in range(0, len(keys), len(keys) // 2_000 + 1):
            assert np.array_equal(index[keys[k]], order[ends[k] - counts[k] : ends[k]])


def test_looks_up_keys():
    index = tfs.ClusterIndex([5, -1, 5, 7])
    assert (len(index), list(index)) == (3, [-1, 5, 7])
    for key in (5, 5.0, np.uint8(5), torch.tensor(5)):
        assert key in index
        assert index[key].tolist() == [0, 2]
    for absent in (6, 5.5, "5", None, 2**70):
        assert absent not in index
        with pytest.raises(KeyError):
            index[absent]


def test_take_and_extract():
    index = tfs.ClusterIndex(list("abaab"))
    assert [index.take("a", n).tolist() for n in (0, 2, 9)] == [[], [0, 2], [0, 2, 3]]
    assert index.take("z", 2).tolist() == []
    assert [part.tolist() for part in index.extract("b", 1)] == [[1], [0, 2, 3, 4]]
    assert [part.tolist() for part in index.extract("z", 1)] == [[], [0, 1, 2, 3, 4]]
    with pytest.raises(ValueError, match="n must be at least 0"):
        index.take("a", -1)


def test_is_read_only_and_independent_of_its_input():
    labels = np.array([1, 0, 1])
    original = tfs.ClusterIndex(labels)
    labels[:] = 0
    for index in (original, pickle.loads(pickle.dumps(original))):
        assert index[1].tolist() == [0, 2]
        assert index[1].dtype == np.int64
        for array in (index[1], index.keys, index.counts):
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True


def test_a_view_outlives_its_index():
    view = tfs.ClusterIndex(np.arange(SIZE) % 2)[1]
    gc.collect()
    tfs.ClusterIndex(np.zeros(SIZE, dtype=int))
    assert np.array_equal(view, np.arange(1, SIZE, 2))


def count_with_threads(_):
    return len(tfs.ClusterIndex(np.arange(SIZE) % 7, num_threads=2))


def test_threads_work_after_a_fork():
    assert count_with_threads(None) == 7
    loader = DataLoader(
        [0],
        collate_fn=count_with_threads,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert list(loader) == [7]


RNG = np.random.default_rng(0)
NUMBERS = RNG.integers(6, size=300) * 7 - 3
SHARDS = tfs.partition.dirichlet(NUMBERS, 4, alpha=0.5)


def exchanged(labels):
    result = tfs.exchange_samples(range(300), labels, max_moves=0)
    return result.clusters.tolist()


def balanced_turns(labels):
    return [list(turn.sampler) for turn in tfs.ClientSchedule(SHARDS, 2, balance=labels).round(0)]


USES_OF_LABELS = {
    "iid": lambda labels: tfs.partition.iid(labels, 3),
    "dirichlet": lambda labels: tfs.partition.dirichlet(labels, 3, alpha=0.3, min_size=70),
    "sorted_shards": lambda labels: tfs.partition.sorted_shards(labels, 3),
    "from_counts": lambda labels: tfs.partition.from_counts(
        labels, np.ones((2, len(set(labels))), int)
    ),
    "unbalanced_shards": lambda labels: tfs.partition.unbalanced_shards(
        labels, 3, size_exponent=1, sorted_fraction=0.5
    ),
    "client_dirichlet": lambda labels: tfs.partition.client_dirichlet(labels, 3, alpha=0.3),
    "pathological": lambda labels: tfs.partition.pathological(labels, 6, classes_per_client=2),
    "by_id": lambda labels: tfs.partition.by_id(labels),
    "matching": lambda labels: tfs.partition.matching(SHARDS, labels, labels),
    "counts": lambda labels: SHARDS.counts(labels).tolist(),
    "skew": SHARDS.skew,
    "summary": SHARDS.summary,
    "plan_exchange": lambda labels: tfs.plan_exchange(SHARDS, labels, max_moves=30).apply(seed=1),
    "exchange_samples": exchanged,
    "balance": lambda labels: list(tfs.DistributedShardSampler(300, balance=labels)),
    "its state": lambda labels: tfs.DistributedShardSampler(300, balance=labels).state_dict(),
    "turns": balanced_turns,
    "ClusterIndex": lambda labels: [
        ClusterIndex(labels)[key].tolist() for key in sorted(set(labels))
    ],
}


@pytest.mark.parametrize("use", USES_OF_LABELS)
@pytest.mark.parametrize(
    "labels", [NUMBERS, list(map(str, NUMBERS)), NUMBERS > 5], ids=["int", "str", "bool"]
)
def test_it_goes_wherever_labels_go(labels, use):
    index = ClusterIndex(labels)
    for _ in range(2):  # No call may change the index.
        assert USES_OF_LABELS[use](index) == USES_OF_LABELS[use](labels)
    assert np.asarray(index).tolist() == list(labels)


def test_a_partition_with_a_client_for_each_cluster():
    shards = tfs.Partition.from_indices(ClusterIndex(["b", "a", "b"]))
    assert [members.tolist() for members in shards] == [[1], [0, 2]]
    with pytest.raises(ValueError, match="at least one client"):
        tfs.Partition.from_indices(ClusterIndex([]))


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (tfs.plan_exchange(SHARDS, NUMBERS, max_moves=1), r"its \.apply\(\)"),
        (ClusterIndex(NUMBERS), r"Partition.from_indices\(index\)"),
    ],
    ids=["exchange", "index"],
)
def test_advice_on_what_is_not_yet_a_partition(given, advice):
    with pytest.raises(TypeError, match=advice):
        tfs.DistributedShardSampler(300, partition=given)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist])
def test_advice_on_embeddings(form):
    with pytest.raises(ValueError, match="For embeddings, cluster them first"):
        ClusterIndex(form(RNG.normal(size=(5, 8))))
