"""Golden results. A seed must give these in every release: never change one to mend a test."""

import json

import numpy as np
import pytest

from torchfedshard import partition

LABELS = (np.arange(20_000) ** 2 // 7) % 23
ROWS = np.arange(20_000)[:, None] % [3, 50, 7, 11] == 1
IDS = np.arange(20_000) ** 2 % 1_009
ALPHAS = np.arange(1, 24) / 10
SEED = 2**63 + 12_345


def matched(other_labels, **options):
    train = partition.dirichlet(LABELS, 200, alpha=0.1, seed=1)
    return partition.matching(train, LABELS, other_labels, seed=SEED, **options)


def held_out(**options):
    return partition.iid(LABELS, 7, seed=1).split(0.3, groups=IDS, seed=SEED, **options)[1]


STREAMS = {
    "iid with a total": lambda: partition.iid(LABELS, 7, total=5_000, seed=SEED),
    "dirichlet with an alpha per client": lambda: partition.dirichlet(
        LABELS, 23, alpha=ALPHAS, seed=SEED
    ),
    "self-balancing dirichlet with an alpha per client": lambda: partition.dirichlet(
        LABELS, 23, alpha=ALPHAS, self_balancing=True, seed=SEED
    ),
    "client_dirichlet with a total": lambda: partition.client_dirichlet(
        LABELS, 30, alpha=0.3, total=5_000, seed=SEED
    ),
    "client_dirichlet with an alpha per class": lambda: partition.client_dirichlet(
        LABELS, 30, alpha=ALPHAS, seed=SEED
    ),
    "multilabel_dirichlet": lambda: partition.multilabel_dirichlet(ROWS, 30, alpha=0.3, seed=SEED),
    "multilabel_dirichlet topped up": lambda: partition.multilabel_dirichlet(
        ROWS, 30, alpha=0.05, min_size=450, seed=SEED
    ),
    "matching": lambda: matched(LABELS[:3_000]),
    "matching with scarce classes": lambda: matched(IDS[:3_000] % 20, min_size=5),
    "split by groups": held_out,
    "stratified split by groups": lambda: held_out(labels=LABELS),
}


@pytest.mark.parametrize("name", STREAMS)
def test_stream(name, repository):
    stored = json.loads((repository / "tests/stored/partition-streams.json").read_text())
    assert STREAMS[name]().fingerprint == stored[name]
