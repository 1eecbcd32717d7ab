"""Sources, layouts, tails and the cap."""

from collections import Counter
from itertools import chain, cycle, islice, product

import numpy as np
import pytest
from torch.utils.data import DataLoader

import torchfedshard as tfs

TAILS = ["repeat", "drop", "pad", "uneven"]


def partition_of(sizes):
    indices = np.random.default_rng(0).permutation(sum(sizes))
    return tfs.Partition.from_indices(np.split(indices, np.cumsum(sizes)[:-1]))


@pytest.mark.parametrize("layout", ["stride", "block"])
@pytest.mark.parametrize("tail", TAILS)
def test_shared_sources_follow_their_tail_rule(read, layout, tail):
    for size, ranks in [*product([1, 2, 3, 7, 12, 13], range(1, 8)), (40_001, 2)]:
        if tail == "drop" and size < ranks:
            with pytest.raises(ValueError, match="empty epoch"):
                read(size, ranks, layout=layout, tail=tail)
            continue
        (order,), steps = read(size, 1), -(-size // ranks)
        line = {
            "repeat": list(islice(cycle(order), steps * ranks)),
            "drop": order[: size // ranks * ranks],
            "pad": order + [size] * (steps * ranks - size),
            "uneven": order,
        }[tail]
        if layout == "stride":
            expected = [line[rank::ranks] for rank in range(ranks)]
        else:
            expected = [block.tolist() for block in np.array_split(line, ranks)]
        assert read(size, ranks, layout=layout, tail=tail) == expected
        assert read(size, ranks, layout=layout, tail=tail, num_samples=2) == [
            e[:2] for e in expected
        ]


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(
    ("sizes", "ranks"), [([537, 1_260], 2), ([5, 0, 9, 2, 2, 30, 1], 3), ([7, 20], 6), ([11], 4)]
)
def test_partitions_on_any_number_of_ranks(read, samplers, sizes, ranks, tail):
    shards, size = partition_of(sizes), sum(sizes)
    clients = [s.clients.tolist() for s in samplers(size, ranks, partition=shards)]
    own = read(size, ranks, partition=shards, tail="uneven")
    assert sorted(chain(*own)) == list(range(size))
    assert sorted(set(chain(*clients))) == list(range(len(sizes)))
    if len(sizes) <= ranks:
        assert clients == [[rank * len(sizes) // ranks] for rank in range(ranks)]

    lengths = [len(indices) for indices in own]
    steps = {"drop": min(lengths)}.get(tail, max(lengths))
    for mine, once, epoch in zip(
        clients, own, read(size, ranks, partition=shards, tail=tail), strict=True
    ):
        assert len(epoch) == (len(once) if tail == "uneven" else steps)
        assert epoch[: len(once)] == once[:steps]
        allowed = {size} if tail == "pad" else set(chain(*(shards[c] for c in mine)))
        assert set(epoch[len(once) :]) <= allowed
        assert set(once) <= set(chain(*(shards[c] for c in mine)))


def test_a_short_rank_wraps_round_its_own_order(read):
    shards = partition_of([3, 40_000])
    short = read(40_003, 2, partition=shards)[0]
    assert short == list(islice(cycle(short[:3]), 40_000))
    assert read(40_003, 2, partition=shards, shuffle=False)[1] == shards[1].tolist()


def test_packing_balances_the_ranks(read):
    sizes = np.random.default_rng(0).integers(1, 100, size=200).tolist()
    epochs = read(sum(sizes), 7, partition=partition_of(sizes), tail="uneven")
    assert np.ptp([len(epoch) for epoch in epochs]) < 10


def test_clients_of_equal_size_are_shuffled_differently(read):
    first, second = read(40, 2, partition=tfs.Partition.from_indices([range(20), range(20, 40)]))
    assert [index + 20 for index in first] != second


def test_a_function_gives_a_partition_for_each_epoch():
    calls = []

    def partition(epoch):
        calls.append(epoch)
        return tfs.partition.iid(20, 2, sizes=[epoch + 1, 1], seed=epoch)

    sampler = tfs.DistributedShardSampler(20, 2, 0, partition=partition, tail="uneven")
    epochs = [(sampler.set_epoch(e), len(sampler), sorted(sampler))[1:] for e in (0, 3)]
    assert calls == [0, 3]
    assert epochs == [(10, partition(0)[0].tolist()), (16, partition(3)[0].tolist())]


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("repeat", [[0, 1, 0], [0, 1, 2]]),
        ("drop", [[0, 1], [0, 1]]),
        ("pad", [[0, 1, 2], [0, 1, 2]]),
        ("uneven", [[0, 1], [0, 1, 2]]),
    ],
)
def test_local_sizes(tail, expected):
    options = {"shuffle": False, "local_sizes": [2, 3], "tail": tail}
    assert [list(tfs.DistributedShardSampler(2 + r, 2, r, **options)) for r in range(2)] == expected


def test_an_empty_rank(read):
    shards = tfs.Partition.from_indices([[1, 0], []])
    assert read(2, 2, partition=shards, shuffle=False, tail="pad") == [[1, 0], [2, 2]]
    assert read(2, 2, partition=shards, balance=[0, 0], tail="uneven")[1] == []
    for rank, tail in product(range(2), ["repeat", "drop"]):
        with pytest.raises(ValueError, match="a rank has no samples"):
            tfs.DistributedShardSampler(2, 2, rank, partition=shards, tail=tail)


@pytest.mark.parametrize("tail", ["pad", "uneven"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_padding_is_not_scored(samplers, tail, ranks):
    is_right = tfs.PaddedDataset([True, False, False, False, False])
    scores = Counter()
    for sampler in samplers(is_right, ranks, tail=tail):
        for right, is_real in DataLoader(is_right, batch_size=2, sampler=sampler):
            scores.update(right[is_real].tolist())
    assert scores == {True: 1, False: 4}
