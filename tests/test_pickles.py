"""Pickles that the first release wrote. They name private modules, which therefore cannot move."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import torchfedshard as tfs

STORED = Path(__file__).parent / "stored"


def test_a_released_partition_loads():
    labels = np.arange(60) // 15
    loaded = pickle.loads((STORED / "partition-v1.pickle").read_bytes())
    fresh = tfs.partition.sorted_shards(labels, 3, seed=1)
    assert loaded == fresh
    assert (loaded.fingerprint, loaded.skew(labels)) == (fresh.fingerprint, fresh.skew(labels))
    assert not loaded[0].flags.writeable


@pytest.mark.parametrize("name", ["planned", "private", "transition"])
def test_a_released_exchange_loads(name):
    exchange = pickle.loads((STORED / "exchanges-v1.pickle").read_bytes())[name]
    assert json.loads((STORED / "exchanges-v1.json").read_text())[name] == {
        "after": exchange.apply(seed=3).fingerprint,
        "pool": exchange.pool(seed=3).tolist(),
        "printed": str(exchange),
    }
