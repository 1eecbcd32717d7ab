"""Our schemes and those of flwr-datasets draw from the same distributions."""

import os

import numpy as np
import pytest
from scipy import stats

import torchfedshard as tfs

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
flower = pytest.importorskip("flwr_datasets.partitioner", reason="needs the bench extra")
datasets = pytest.importorskip("datasets")

LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 200))
VALUES = LABELS + np.random.default_rng(1).random(len(LABELS))
CLIENTS, RUNS = 10, 25

PAIRS = {
    "iid": (
        lambda seed: tfs.partition.iid(LABELS, CLIENTS, seed=seed),
        lambda seed: flower.IidPartitioner(CLIENTS),
    ),
    **{
        f"dirichlet {alpha} {balancing}": (
            lambda seed, a=alpha, b=balancing: tfs.partition.dirichlet(
                LABELS, CLIENTS, alpha=a, self_balancing=b, seed=seed
            ),
            lambda seed, a=alpha, b=balancing: flower.DirichletPartitioner(
                CLIENTS, "label", a, 1, self_balancing=b, seed=seed
            ),
        )
        for alpha, balancing in ((0.1, False), (1.0, False), (0.3, True))
    },
    "client_dirichlet": (
        lambda seed: tfs.partition.client_dirichlet(LABELS, CLIENTS, alpha=0.3, seed=seed),
        lambda seed: flower.InnerDirichletPartitioner([200] * CLIENTS, "label", 0.3, seed=seed),
    ),
    "sorted_shards": (
        lambda seed: tfs.partition.sorted_shards(LABELS, CLIENTS, shards_per_client=4, seed=seed),
        lambda seed: flower.ShardPartitioner(CLIENTS, "label", 4, seed=seed),
    ),
    "pathological": (
        lambda seed: tfs.partition.pathological(LABELS, CLIENTS, classes_per_client=3, seed=seed),
        lambda seed: flower.PathologicalPartitioner(
            CLIENTS, "label", 3, "deterministic", seed=seed
        ),
    ),
    "by_value": (
        lambda seed: tfs.partition.by_value(VALUES, CLIENTS, strictness=0.7, seed=seed),
        lambda seed: flower.ContinuousPartitioner(CLIENTS, "value", 0.7, seed=seed),
    ),
}


def flower_split(partitioner, seed):
    rows = np.random.default_rng(seed).permutation(len(LABELS))  # Its IID split does not shuffle.
    columns = {"row": rows, "label": LABELS[rows], "value": VALUES[rows]}
    partitioner.dataset = datasets.Dataset.from_dict(columns)
    return tfs.Partition.from_indices(
        [partitioner.load_partition(c)["row"] for c in range(CLIENTS)]
    )


def describe(shards):
    return shards.skew(LABELS), shards.sizes.std(), (shards.counts(LABELS) > 4).mean()


@pytest.mark.filterwarnings("ignore:The specified min_partition_size")
@pytest.mark.parametrize("name", PAIRS)
def test_skew_sizes_and_coverage_agree(name):
    ours, theirs = PAIRS[name]
    mine = np.array([describe(ours(seed)) for seed in range(10 * RUNS)])
    other = np.array([describe(flower_split(theirs(seed), seed)) for seed in range(RUNS)])
    error = np.hypot(stats.sem(mine), stats.sem(other))
    # The slack is for rounding, which differs by a sample.
    assert (np.abs(mine.mean(axis=0) - other.mean(axis=0)) <= 4 * error + [1e-3, 1, 1e-3]).all()
