"""Both ways between us and the real flwr-datasets, offline."""

import doctest
import os
import pickle
import re
from functools import partial

import numpy as np
import pytest

import torchfedshard as tfs

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
flwr_datasets = pytest.importorskip("flwr_datasets", reason="needs the bench extra")
datasets = pytest.importorskip("datasets")
flower = pytest.importorskip("flwr_datasets.partitioner")
preprocessors = pytest.importorskip("flwr_datasets.preprocessor")
integration = pytest.importorskip("torchfedshard.integrations.flower")
Partitioner, to_partition = integration.Partitioner, integration.to_partition

LABELS = np.random.default_rng(0).integers(6, size=600)
TAGS = (np.random.default_rng(1).random((600, 4)) < 0.3).astype(int)
SCHEME = partial(tfs.partition.dirichlet, num_clients=5, alpha=0.1, seed=3)
SHARDS = SCHEME(LABELS)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(min_partition_size|null_placement|sum of .*part)"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flower")
    (folder / "digits").mkdir()
    for split, start in (("train", 0), ("test", 600)):
        columns = {"id": start + np.arange(600), "label": LABELS, "tags": TAGS.tolist()}
        datasets.Dataset.from_dict(columns).to_parquet(folder / f"digits/{split}.parquet")
    return folder


@pytest.fixture(autouse=True)
def _offline(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")


def federated(partitioner, **options):
    partitioners = {"train": partitioner}
    return flwr_datasets.FederatedDataset(dataset="digits", partitioners=partitioners, **options)


def assigned(partitioner, **options):
    return federated(partitioner, **options).partitioners["train"]


def ids_of(partitioner):
    clients = [partitioner.load_partition(c)["id"] for c in range(partitioner.num_partitions)]
    return tfs.Partition.from_indices(clients, allow_overlap=True)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"seed": None}])
@pytest.mark.parametrize("arguments", [(SCHEME, "label"), (SHARDS,), (lambda _: SHARDS, "label")])
def test_our_split_is_the_same_under_any_shuffle(arguments, options):
    data = federated(Partitioner(*arguments), **options)
    assert list(data.load_partition(2)["label"]) == LABELS[SHARDS[2]].tolist()
    assert ids_of(data.partitioners["train"]) == SHARDS
    assert to_partition(data.partitioners["train"]) == SHARDS


def test_multi_hot_columns_empty_clients_and_shared_samples():
    scheme = partial(tfs.partition.multilabel_dirichlet, num_clients=4, alpha=0.3)
    assert ids_of(assigned(Partitioner(scheme, "tags"))) == scheme(TAGS)
    odd = tfs.Partition.from_indices([[], [9, 2], [2, 3, 4]], allow_overlap=True)
    for shuffle in (True, False):
        partitioner = assigned(Partitioner(odd), shuffle=shuffle)
        assert ids_of(partitioner) == to_partition(partitioner) == odd


def test_it_pickles_and_serves_flowers_own_tools():
    partitioner = pickle.loads(pickle.dumps(assigned(Partitioner(SCHEME, "label"))))
    counts = pytest.importorskip("flwr_datasets.metrics").compute_counts(partitioner, "label")
    assert np.array_equal(counts.to_numpy(), SHARDS.counts(LABELS))


THEIRS = {
    "iid": lambda: flower.IidPartitioner(4),
    "size": lambda: flower.SizePartitioner([10, 200]),
    "linear": lambda: flower.LinearPartitioner(4),
    "dirichlet": lambda: flower.DirichletPartitioner(4, "label", 0.1, 1, seed=None),
    "inner dirichlet": lambda: flower.InnerDirichletPartitioner([100] * 4, "label", 1.0),
    "shard": lambda: flower.ShardPartitioner(4, "label", 2),
    "pathological": lambda: flower.PathologicalPartitioner(6, "label", 2, "deterministic"),
    "natural id": lambda: flower.NaturalIdPartitioner("label"),
    "grouped id": lambda: flower.GroupedNaturalIdPartitioner("label", 2),
    "continuous": lambda: flower.ContinuousPartitioner(4, "label", 0.7),
    "distribution": lambda: flower.DistributionPartitioner(np.ones((6, 2)), 6, 2, "label", 5),
}


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("name", THEIRS)
def test_their_split_names_the_original_rows(name, shuffle):
    partitioner = assigned(THEIRS[name](), shuffle=shuffle)
    assert to_partition(partitioner) == ids_of(partitioner)
    assert partitioner.dataset.column_names == ["id", "label", "tags"]


@pytest.mark.parametrize(
    "preprocessor",
    [
        lambda splits: splits.rename_column("tags", "other"),
        preprocessors.Merger({"train": ("train", "test")}),
    ],
)
def test_preprocessors_that_keep_the_order(preprocessor):
    partitioner = assigned(THEIRS["shard"](), preprocessor=preprocessor)
    assert to_partition(partitioner) == ids_of(partitioner)


DIVIDER = preprocessors.Divider({"train": {"valid": 0.2, "train": 0.8}})


@pytest.mark.parametrize(
    "options",
    [
        {"preprocessor": lambda splits: splits.map(lambda row: {"more": 1})},
        {
            "preprocessor": lambda splits: splits.map(lambda row: {"more": 1}),
            "keep_in_memory": True,
        },
        {"preprocessor": lambda splits: splits.filter(lambda row: row["id"] % 5 > 0)},
        {"preprocessor": DIVIDER},
        {"preprocessor": DIVIDER, "shuffle": False},
    ],
)
def test_a_lost_order_is_refused_and_never_gives_an_iid_split(options):
    with pytest.raises(ValueError, match="cannot be traced"):
        federated(Partitioner(SHARDS), **options).load_partition(0)
    assert ids_of(assigned(Partitioner(SCHEME, "label"), **options)).skew(LABELS) > 0.5

    theirs = assigned(THEIRS["shard"](), **options)
    with pytest.raises(ValueError, match="original_order=False"):
        to_partition(theirs)
    shards = to_partition(theirs, original_order=False)
    ids = np.array(theirs.dataset["id"])
    assert tfs.Partition.from_indices([ids[members] for members in shards]) == ids_of(theirs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Partitioner("dirichlet", "label"), "scheme must be a function"),
        (lambda: Partitioner(SCHEME), "column must name"),
        (lambda: ids_of(assigned(Partitioner(SCHEME, "y"))), "one of 'id', 'label', 'tags'"),
        (lambda: ids_of(assigned(Partitioner(list, "label"))), "scheme must be a Partition"),
        (lambda: ids_of(assigned(Partitioner(tfs.partition.iid(601, 2)))), "has 600 rows"),
        (lambda: assigned(Partitioner(SHARDS)).load_partition(5), "not among the 5 clients"),
        (lambda: to_partition(federated(3)), r"\.partitioners\["),
        (lambda: to_partition(flower.IidPartitioner(2)), "no dataset yet"),
        (lambda: to_partition(assigned(flower.VerticalEvenPartitioner(2))), "whole rows"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


def test_the_manual_and_the_docstrings_run(repository):
    page = (repository / "docs/flower.md").read_text()
    namespace = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), namespace)
    assert namespace["shards"].skew(LABELS) > 0.4
    results = doctest.testmod(integration)
    assert (results.failed, results.attempted > 0) == (0, True)
