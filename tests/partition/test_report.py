import dataclasses
import json

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard import Partition

SHARDS = Partition.from_indices([[0, 1, 2, 3], [], [3, 4]], allow_overlap=True)
LABELS = ["a", "a", "b", "c", "c", "d", "d"]


def test_the_figures_are_plain_values():
    assert json.loads(json.dumps(dataclasses.asdict(SHARDS.summary(LABELS)))) == {
        "num_clients": 3,
        "num_empty_clients": 1,
        "num_samples": 6,
        "num_repeated": 1,
        "sizes": {"min": 0, "median": 2, "mean": 2, "max": 4},
        "fingerprint": SHARDS.fingerprint,
        "num_unassigned": 2,
        "num_classes": 4,
        "classes_per_client": {"min": 0, "median": 1, "mean": 4 / 3, "max": 3},
        "skew": pytest.approx(1 / 3),
    }


def test_it_prints_as_a_table():
    summary = SHARDS.summary(LABELS)
    assert str(summary) == repr(summary)
    assert str(summary).splitlines() == [
        "clients             3 (1 empty)",
        "samples             6 (1 repeated, 2 unassigned)",
        "samples per client  0 to 4 (median 2, mean 2)",
        "classes             4",
        "classes per client  0 to 3 (median 1, mean 1.3)",
        "skew                0.333",
        f"fingerprint         {SHARDS.fingerprint}",
    ]


def test_without_labels_it_gives_only_sizes():
    summary = tfs.partition.iid(20_000, 4).summary()
    assert (summary.skew, summary.num_classes, summary.classes_per_client) == (None, None, None)
    assert str(summary).splitlines()[:-1] == [
        "clients             4",
        "samples             20,000",
        "samples per client  5,000",
    ]


def test_a_partition_without_samples_has_a_summary():
    summary = Partition.from_indices([[]]).summary([1, 2])
    assert (summary.num_samples, summary.num_unassigned, summary.skew) == (0, 2, 0)


def test_no_table_of_clients_by_classes_is_built():
    ids = np.arange(300_000)
    assert tfs.partition.by_id(ids).summary(ids).classes_per_client.max == 1


def test_too_few_labels_are_refused():
    with pytest.raises(ValueError, match="labels has 2 entries"):
        SHARDS.summary(["a", "b"])
