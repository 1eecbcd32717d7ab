"""One real rank among hundreds of simulated ones, each of which does to it as it does to them."""

import json
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard._distributed.communicator import Communicator

NUM_CLUSTERS = 2


def peak_bytes(num_ranks, rounding, monkeypatch):
    class Mirrored(Communicator):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.size = num_ranks

        def gather(self, value):
            if isinstance(value, dict) and "global_rank" in value:
                return [value | {"global_rank": rank} for rank in range(num_ranks)]
            return [json.loads(json.dumps(value)) for _ in range(num_ranks)]

        @contextmanager
        def all_to_all(self, inbox, outbox, in_sizes, out_sizes):
            inbox[:] = outbox
            yield

    monkeypatch.setattr("torchfedshard.silo._exchange.Communicator", Mirrored)
    labels = np.arange(64) % NUM_CLUSTERS
    transition = np.zeros((NUM_CLUSTERS, num_ranks))
    transition[:, -4:] = 1 / 8
    options = {"transition": transition, "rounding": rounding, "chunk_bytes": 1024}
    tracemalloc.start()
    try:
        result = tfs.exchange_samples(tfs.ArrayDataset(labels), labels, progress=False, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result.sent) == 32
    assert result.sizes.tolist() == [64] * num_ranks
    return peak


@pytest.mark.parametrize("rounding", ["floor", "even"])
def test_memory_with_a_transition_grows_as_the_ranks_do(rounding, monkeypatch):
    _, few, many = (peak_bytes(ranks, rounding, monkeypatch) for ranks in (8, 400, 3200))
    assert many < 9 * few
    assert many < 3200**2  # Less than a byte for each pair of ranks.
