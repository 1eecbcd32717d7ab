"""Golden results. A seed must give these in every release: never change one to mend a test."""

import hashlib
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

import torchfedshard as tfs
from torchfedshard import partition

STORED = Path(__file__).parent / "stored"
LABELS = (np.arange(20_000) ** 2 // 7) % 23
SEED = 2**63 + 12_345
PARTS = ConcatDataset([range(101), range(10**11)])


def shards():
    return partition.iid(len(LABELS), 4, sizes=[1, 2, 3, 14], seed=1)


def epoch(size=20_000, ranks=4, **options):
    sampler = tfs.DistributedShardSampler(size, ranks, ranks - 1, seed=SEED, **options)
    sampler.set_epoch(3)
    return [list(islice(sampler, 20_000))]


def tokens(ranks=4, max_tokens=900, padded=True, **options):
    sampler = tfs.DistributedShardSampler(len(LABELS), ranks, ranks - 1, seed=SEED, **options)
    sampler.set_epoch(3)
    return tfs.TokenBatchSampler(sampler, 20 + LABELS * 3, max_tokens, padded=padded)


def exchange():
    return tfs.Exchange.from_transition(
        shards(), LABELS % 3, np.full((4, 3, 4), 0.2), rounding="floor"
    )


def turns(**options):
    shards = partition.iid(1_000, 50)
    schedule = tfs.ClientSchedule(shards, 6, num_replicas=2, rank=1, seed=SEED, **options)
    return [[turn.client, *turn.sampler] for turn in schedule.round(5)]


def scheme(name, *arguments, **options):
    return lambda: getattr(partition, name)(LABELS, *arguments, seed=SEED, **options)


def sized(draw, **options):
    return lambda: partition.iid(LABELS, 30, sizes=draw(30, seed=SEED, **options))


STREAMS = {
    **{
        f"order of {size}": lambda size=size: epoch(size)
        for size in (50, 4_096, 4_097, 10**7, 10**12, 2**63 - 1)
    },
    "order of a client": lambda: epoch(partition=shards()),
    "order of packed clients": lambda: epoch(ranks=2, partition=shards()),
    "order of a split client": lambda: epoch(ranks=8, partition=shards()),
    "order of a local dataset": lambda: epoch(70, 2, local_sizes=[90, 70]),
    "balanced order": lambda: epoch(balance=LABELS, max_repeats=None),
    "capped balanced order": lambda: epoch(
        partition=shards(), balance=np.minimum(LABELS, 2), max_repeats=2
    ),
    "default balanced order": lambda: epoch(balance=np.arange(len(LABELS)) < 3),
    "order of a client with more ranks": lambda: epoch(ranks=7, partition=shards()),
    "weighted order": lambda: epoch(weights=LABELS / 7),
    "weighted order of a client": lambda: epoch(partition=shards(), weights=LABELS, epoch_size=999),
    "mixture of parts": lambda: epoch(PARTS, proportions=[0.3, 0.7]),
    "mixture of labels": lambda: epoch(balance=LABELS % 3, proportions={0: 0.1, 1: 0.7, 2: 0.5}),
    "short epoch": lambda: epoch(epoch_size=7_001),
    "long balanced epoch": lambda: epoch(balance=LABELS, epoch_size=30_001),
    "blocks": lambda: epoch(ranks=3, blocks=130),
    "blocks of a client": lambda: epoch(partition=shards(), blocks=130, block_window=3),
    "blocks of a mixture": lambda: epoch(
        ConcatDataset([range(700), range(19_300)]), proportions=[0.3, 0.7], blocks=130
    ),
    "blocks of weighted draws": lambda: epoch(weights=np.sort(LABELS), blocks=130),
    "blocks of a short epoch": lambda: epoch(epoch_size=7_001, blocks=130),
    "token batches in blocks": lambda: tokens(blocks=130),
    "padded token batches": tokens,
    "evenly packed token batches": lambda: tokens(max_tokens=9_000, padded=False, epoch_size=5_000),
    "tightly packed token batches": lambda: tokens(7, 130, padded=False),
    "token batches of a client": lambda: tokens(partition=shards()),
    "schedule": turns,
    "turns of equal length": lambda: turns(samples_per_turn=7),
    "iid": scheme("iid", 7),
    "dirichlet_sizes": sized(partition.dirichlet_sizes, alpha=0.5),
    "lognormal_sizes": sized(partition.lognormal_sizes, sigma=0.5),
    "dirichlet": scheme("dirichlet", 30, alpha=0.5),
    "dirichlet with a large alpha": scheme("dirichlet", 30, alpha=20),
    "dirichlet topped up": scheme("dirichlet", 300, alpha=0.01, min_size=10),
    "dirichlet self-balancing": scheme("dirichlet", 30, alpha=0.1, self_balancing=True),
    "client_dirichlet": scheme("client_dirichlet", 30, alpha=0.3),
    "sorted_shards": scheme("sorted_shards", 30),
    "unbalanced_shards": scheme("unbalanced_shards", 30, size_exponent=1.2, sorted_fraction=0.4),
    "pathological": scheme("pathological", 30, classes_per_client=3),
    "from_counts": scheme("from_counts", np.arange(5 * 23).reshape(5, 23) % 7),
    "by_value": scheme("by_value", 30),
    "by_value with noise": scheme("by_value", 30, strictness=0.6),
    "by_id": lambda: partition.by_id(LABELS, 5),
    "split": lambda: shards().split(0.3, seed=SEED)[1],
    "stratified split": lambda: shards().split(0.3, labels=LABELS, seed=SEED)[1],
    "exchange": lambda: exchange().apply(seed=SEED),
    "pool": lambda: [exchange().pool(seed=SEED)],
}


def digest(lists):
    text = json.dumps([[int(index) for index in indices] for indices in lists])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", STREAMS)
def test_stream(name):
    assert digest(STREAMS[name]()) == json.loads((STORED / "streams.json").read_text())[name]


def test_readable_samples():
    assert list(tfs.DistributedShardSampler(10)) == [6, 0, 8, 9, 2, 5, 1, 7, 3, 4]
    assert list(islice(tfs.DistributedShardSampler(10**6), 3)) == [274979, 442935, 591181]
    assert [members.tolist() for members in partition.iid(6, 2)] == [[3, 4, 5], [0, 1, 2]]
    assert (
        tfs.Partition.from_indices([[2, 0], [1]]).fingerprint == "e078435609103a35d8bc217103e2eda8"
    )


def stored_samplers():
    options = {"seed": SEED, "balance": LABELS, "max_repeats": 5, "num_samples": 900}
    return {
        "shared": tfs.DistributedShardSampler(len(LABELS), 4, 1, seed=SEED),
        "partition": tfs.DistributedShardSampler(len(LABELS), 4, 1, partition=shards(), **options),
        "local": tfs.DistributedShardSampler(70, 2, 1, local_sizes=[90, 70], tail="pad"),
    }


def test_sampler_state_of_version_1_resumes():
    stored = json.loads((STORED / "sampler-state-v1.json").read_text())
    for name, sampler in stored_samplers().items():
        sampler.load_state_dict(stored[name]["state"])
        assert digest([sampler]) == stored[name]["rest"]


def samplers_of_version_2(ranks):
    def sampler(dataset=LABELS, **options):
        return tfs.DistributedShardSampler(dataset, ranks, ranks - 1, seed=SEED, **options)

    return {
        "weights": sampler(weights=LABELS, epoch_size=5_000),
        "parts": sampler(PARTS, proportions=[0.3, 0.7], epoch_size=5_000),
        "labels": sampler(balance=LABELS % 2, proportions={0: 1, 1: 2}),
        "blocks": sampler(blocks=130),
        "partition after two changes of ranks": sampler(partition=shards(), tail="pad"),
        "tokens after two changes of ranks": tokens(ranks),
    }


def samplers_of_version_3(ranks):
    def sampler(**options):
        return tfs.DistributedShardSampler(LABELS, ranks, ranks - 1, seed=SEED, **options)

    return {
        "blocks after two changes of ranks": sampler(blocks=130, balance=LABELS),
        "clients' blocks after two changes of ranks": sampler(blocks=130, partition=shards()),
        "block layout after two changes of ranks": sampler(layout="block"),
        "tokens in blocks after two changes of ranks": tokens(ranks, blocks=130),
    }


@pytest.mark.parametrize("version", [2, 3])
def test_sampler_states_of_later_versions_resume(version):
    stored = json.loads((STORED / f"sampler-state-v{version}.json").read_text())
    samplers = samplers_of_version_2(3) | (samplers_of_version_3(3) if version > 2 else {})
    for name, sampler in samplers.items():
        sampler.load_state_dict(stored[name]["state"])
        assert digest(np.atleast_1d(each) for each in sampler) == stored[name]["rest"]
