"""A Dirichlet split of ImageNet's size, and an exchange between clients."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import torchfedshard as tfs
from benchmarks.harness import Row, agree, import_peer, measure

ALPHA = 0.5


def run(scale: float) -> Iterator[Row]:
    yield from _dirichlet_beside_peers(scale)
    yield _small_dirichlet(int(50_000 * scale))
    yield _exchange(int(10**7 * scale))


def numpy_loop(labels: np.ndarray, classes: int, clients: int) -> list[np.ndarray]:
    """The script that most papers carry."""
    rng = np.random.default_rng(0)
    pieces = []
    for label in range(classes):
        members = rng.permutation(np.flatnonzero(labels == label))
        cuts = np.cumsum(rng.dirichlet(np.full(clients, ALPHA)))[:-1] * len(members)
        pieces.append(np.split(members, cuts.astype(int)))
    return [np.concatenate(client) for client in zip(*pieces, strict=True)]


def _dirichlet_beside_peers(scale: float) -> Iterator[Row]:
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    flower = import_peer("flwr_datasets.partitioner")
    fedlab = import_peer("fedlab.utils.dataset.functional")
    # The job is the samples and the classes x clients table, so both shrink by `scale`.
    classes = clients = round(1000 * math.sqrt(scale))
    labels = np.random.default_rng(0).integers(classes, size=int(1_281_167 * scale))
    table = import_peer("datasets").Dataset.from_dict({"label": labels})

    def flower_split() -> list[list[int]]:
        # Only its index lists: load_partition would also build a dataset for each client.
        partitioner = flower.DirichletPartitioner(clients, "label", ALPHA, 1, shuffle=False)
        partitioner.dataset = table
        partitioner._determine_partition_id_to_indices_if_needed()
        return list(partitioner._partition_id_to_indices.values())

    def fedlab_split() -> list[np.ndarray]:
        return list(fedlab.hetero_dir_partition(labels, clients, classes, ALPHA, 1).values())

    ours = partial(tfs.partition.dirichlet, labels, clients, alpha=ALPHA)
    splits = {
        "ours": ours,
        "ours, self-balancing": partial(ours, self_balancing=True),
        "flwr-datasets": flower_split,
        "FedLab": fedlab_split,
        "NumPy": partial(numpy_loop, labels, classes, clients),
    }
    results: dict[str, Sequence[Sequence[int]]] = {}

    def keep(name: str) -> None:
        results[name] = splits[name]()

    times = measure({name: partial(keep, name) for name in splits}, repeats=15)
    skews = {}
    for name, result in results.items():
        shards = tfs.Partition.from_indices(result)
        agree(shards.sizes.sum() == len(labels), f"the number of samples ({name})")
        skews[name] = shards.skew(labels)

    work = "`dirichlet`, 1,281,167 samples, 1,000 classes, 1,000 clients"
    for peer, against, like, target in (
        ("flwr-datasets", "flwr-datasets", "ours", 100),
        ("FedLab", "FedLab, both self-balancing", "ours, self-balancing", 100),
        ("NumPy", "a NumPy loop over classes", "ours", 25),
    ):
        agree(abs(skews[peer] - skews[like]) < 0.02, f"the skew ({peer})")
        yield Row(work, against, times[like], times[peer], faster_by=target)


def _small_dirichlet(size: int) -> Row:
    labels = np.random.default_rng(0).integers(10, size=size)
    calls = {
        "ours": partial(tfs.partition.dirichlet, labels, 100, alpha=ALPHA),
        "NumPy": partial(numpy_loop, labels, 10, 100),
    }
    ours, numpy = measure(calls, repeats=201).values()
    work = "`dirichlet`, 50,000 samples, 10 classes, 100 clients"
    return Row(work, "a NumPy loop over classes", ours, numpy, faster_by=1)


def _exchange(size: int) -> Row:
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=size)
    shards = tfs.partition.iid(size, 64)
    transition = rng.dirichlet(np.ones(64), size=(64, 10))  # Nearly every sample moves.

    def reshuffle() -> tfs.Partition:
        return tfs.Exchange.from_transition(shards, labels, transition, rounding="floor").apply()

    held = shards.counts(labels)
    sent = np.floor(transition * held[:, :, None])
    expected = held - sent.sum(axis=2) + sent.sum(axis=0).T
    agree(np.array_equal(reshuffle().counts(labels), expected), "what each client ends with")
    ours, index = measure({"ours": reshuffle, "index": partial(tfs.ClusterIndex, labels)}).values()
    work = "Build and apply an exchange, 10^7 samples, 64 clients, 10 clusters"
    return Row(work, "one `ClusterIndex`", ours, index, within=5)
