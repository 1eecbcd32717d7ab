"""``features``, ``rounding``, ``pool_size`` and ``gather_pool``, against shared storage."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from markers import MARKER, recording_traffic
from results import LABELS, WORDS, array_dataset, skewed
from silo_job import (
    Wrapper,
    assert_as_on_shared_storage,
    from_all_ranks,
    own_part,
    raises_on,
    random_transition,
)
from silo_specimens import assert_same

import torchfedshard as tfs

FEATURES = np.random.default_rng(0).normal(size=(len(LABELS), 40))
FLOOR = {"rounding": "floor"}
PRIVATE = np.arange(len(LABELS)) % 3 == 0


def exchange_own_part(dataset, shards, **options):
    """``options`` are those of shared storage, of which each rank passes its own part."""
    rank = dist.get_rank()
    for name in options.keys() & {"features", "private"}:
        options[name] = options[name][shards[rank]]
    if "transition" in options:
        options["transition"] = options["transition"][rank]
    return tfs.exchange_samples(own_part(dataset, shards[rank]), LABELS[shards[rank]], **options)


def offer_all(dataset, **options):
    rank, size = dist.get_rank(options.get("group")), dist.get_world_size(options.get("group"))
    transition = np.eye(size)[[rank]]
    return tfs.exchange_samples(dataset, [0] * len(dataset), transition=transition, **options)


def check_features_choose_as_on_shared_storage(rank, world_size, folder):
    shards, transition = skewed(world_size), random_transition(5)
    given = tfs.Exchange.from_transition(shards, LABELS, transition)
    limits = {"private": PRIVATE, "pool_size": 9}
    planned = tfs.plan_exchange(shards, LABELS, **limits)
    unknown_if_private = np.where(PRIVATE[:, None], np.nan, FEATURES)
    for exchange, plan, options in (
        (given, {"transition": transition}, {"features": FEATURES}),
        (given, {"transition": transition}, {"features": FEATURES, "seed": 1, "copy": True}),
        (planned, limits, {"features": unknown_if_private, "seed": 2}),
    ):
        result = exchange_own_part(WORDS, shards, **plan, **options)
        after = exchange.apply(**options)[rank]
        # With a seed, the order within one sender's cluster follows the numbering of all moves.
        arrange = sorted if "seed" in options else list
        assert arrange(result) == arrange(WORDS[index] for index in after)
        assert set(after) != set(exchange.apply(**options | {"features": None})[rank])
        pool = exchange.pool(seed=options.get("seed"))
        assert list(result.gather_pool()) == [WORDS[index] for index in pool]
    assert not PRIVATE[shards[rank][result.sent[:, 0]]].any()


def check_features_never_travel(rank, world_size, folder):
    class Unreadable:
        def __array__(self, *arguments, **options):
            raise ValueError(MARKER.decode())

    def exchange(features):
        options = {"transition": [[0.5 / world_size] * world_size], "features": features}
        return tfs.exchange_samples(range(12), [0] * 12, **options)

    marked = np.frombuffer(MARKER * 12, np.uint8).reshape(12, -1)
    with recording_traffic() as traffic:
        assert len(exchange(marked).gather_pool()) == 6
        for bad, kind, message in (
            (Unreadable(), ValueError, "SECRET"),
            (np.zeros(12, [(MARKER.decode(), int)]), TypeError, "one row of numbers"),
            (marked[1:], ValueError, "one row of numbers"),
            (np.full((12, 2), np.nan), ValueError, "finite"),
        ):
            with raises_on(1, kind, f"features.*{message}"):
                exchange(bad if rank == 1 else marked)
    assert MARKER not in traffic


def check_rounding(rank, world_size, folder):
    shards, small = skewed(world_size), np.full((world_size, 5, world_size), 0.04)
    for transition, options in ((random_transition(5), {}), (small, {}), (small, FLOOR)):
        exchange = tfs.Exchange.from_transition(shards, LABELS, transition, **options)
        result = exchange_own_part(WORDS, shards, transition=transition, **options)
        assert_as_on_shared_storage(result, WORDS, LABELS, shards, exchange)


def check_options_that_are_refused(rank, world_size, folder):
    given = {"transition": random_transition(5)}
    for options, message in (
        (given | {"pool_size": 3}, "pool_size=3 is for the planner"),
        (given | {"rounding": "up"}, "rounding must be one of"),
        (given | (FLOOR if rank else {}), "rounding is 'even' on rank 0 but 'floor'"),
        (FLOOR, "pass transition, or leave rounding out"),
        ({"pool_size": rank}, "pool_size is 0 on rank 0 but 1 on rank 1"),
        ({"pool_size": -1}, "pool_size must be at least 0"),
    ):
        with pytest.raises(ValueError, match=message):
            exchange_own_part(WORDS, skewed(world_size), **options)
    with raises_on(0, ValueError, "pool_size is 81, but only 80"):
        exchange_own_part(WORDS, skewed(world_size), pool_size=81, private=PRIVATE)


def check_a_pool_needs_links_from_its_senders_to_every_rank(rank, world_size, folder):
    links = np.zeros((world_size, world_size), bool)
    with pytest.raises(ValueError, match=rf"go to every rank, but links\[{rank}\]\[\d\] forbids"):
        tfs.exchange_samples(range(6), [0] * 6, pool_size=6, links=links)
    links[0, 1:] = True
    with pytest.raises(ValueError, match="on rank 1: " if rank == 0 else "forbids that route"):
        tfs.exchange_samples(range(6), [0] * 6, pool_size=6, links=links)
    options = {"pool_size": 6, "links": links, "private": [rank > 0] * 6}
    assert list(tfs.exchange_samples([rank] * 6, [0] * 6, **options).gather_pool()) == [0] * 6


def check_the_pool_is_approved_and_in_the_ledger(rank, world_size, folder):
    with pytest.raises(ValueError, match="refused the exchange"):
        tfs.exchange_samples(range(6), [0] * 6, pool_size=6, approve=lambda sent: len(sent) == 0)
    own, asked = [(rank, at) for at in range(8)], []
    options = {"transition": [[1 / 8] * world_size], "seed": 1, "store": folder}
    result = tfs.exchange_samples(own, [0] * 8, approve=lambda it: not asked.append(it), **options)
    assert asked[0].tolist() == result.sent.tolist() == tfs.open_store(folder, own).sent.tolist()
    pool = list(result.gather_pool())
    for sender, ledger in enumerate(from_all_ranks(result.sent.tolist())):
        received = [at for home, at in [*result, *pool] if home == sender != rank]
        assert received == [at for at, receiver in ledger if receiver == rank]
        assert len(received) == 2 * (sender != rank)


def check_the_gathered_pool(rank, world_size, folder):
    shards, options = skewed(world_size), {"max_moves": 10, "pool_size": 23}
    exchange = tfs.plan_exchange(shards, LABELS, **options)
    for kind, dataset in enumerate((WORDS, array_dataset())):
        store, wanted = folder / str(kind), [dataset[index] for index in exchange.pool(seed=5)]
        result = exchange_own_part(dataset, shards, seed=5, store=store, **options)
        assert_as_on_shared_storage(result, dataset, LABELS, shards, exchange, seed=5)
        pool = result.gather_pool()
        assert_same(list(pool), wanted)
        assert_same(list(tfs.open_store(store, result).gather_pool()), wanted)
        assert list(exchange_own_part(dataset, shards, max_moves=0).gather_pool()) == []

        # Earlier arrivals can join a later pool.
        everything = [dataset[index] for index in exchange.apply(seed=5).indices]
        assert_same(list(offer_all(result).gather_pool()), everything)


def check_the_pool_is_shared_data(rank, world_size, folder):
    values = torch.tensor([[rank] * len(MARKER)] * 4 + [list(MARKER)], dtype=torch.uint8)
    transition, private = 0.8 * np.eye(world_size)[[rank]], [False] * 4 + [True]
    for dataset in (tfs.ArrayDataset(values, batch_transform=torch.clone), list(values)):
        result = tfs.exchange_samples(dataset, [0] * 5, transition=transition, private=private)
        saved = pickle.dumps(result.gather_pool())
        assert MARKER not in saved
        pool = pickle.loads(saved)
        sampler = tfs.DistributedShardSampler(pool)
        sampler.check_ranks()
        (batch,) = tfs.make_loader(pool, 4, sampler=sampler)
        read = np.concatenate(from_all_ranks(batch[:, 0].tolist()))
        assert np.bincount(read).tolist() == [4] * world_size


def check_a_random_transform_is_not_frozen_into_the_pool(rank, world_size, folder):
    noisy = offer_all(tfs.ArrayDataset(torch.zeros(2, 3), batch_transform=torch.rand_like))
    with pytest.raises(ValueError, match="wrap the result in TransformedDataset"):
        noisy.gather_pool()


def check_gathering_fails_on_all_ranks(rank, world_size, folder):
    first, second = offer_all([1, 2], store=folder), offer_all([1, 2], seed=1)
    with pytest.raises(ValueError, match="results of different exchanges"):
        (first if rank else second).gather_pool()
    with pytest.raises(ValueError, match="rank 1 holds the result of rank 0"):
        tfs.open_store(folder.parent / "0", [1, 2]).gather_pool()
    with raises_on(1, TypeError, r"dataset\[1\] is .* cannot travel"):
        offer_all([1, object() if rank == 1 else 2]).gather_pool()
    with raises_on(1, RuntimeError, r"dataset\[0\] raised ZeroDivisionError"):
        offer_all(Wrapper([1, 2], lambda _: 1 / (rank - 1))).gather_pool()
    for result, sink in (
        (first, "EncodedSink"),
        (offer_all(tfs.ArrayDataset(np.ones(2))), "RowSink"),
    ):
        lost = mock.patch(f"torchfedshard.silo._storage.sinks.{sink}.write")
        with lost, pytest.raises(RuntimeError, match="from rank 0 has the wrong size"):
            result.gather_pool()
    assert list(first.gather_pool()) == [1, 2] * world_size


def check_the_pool_of_a_sub_group(rank, world_size, folder):
    members = list(range(1, world_size))
    group, of_all = dist.new_group(members), offer_all([rank])
    if rank in members:
        result = offer_all([rank], group=group, store=folder)
        assert list(result.gather_pool(group=group)) == members
        assert list(tfs.open_store(folder, [rank]).gather_pool(group=group)) == members
        for wrong, options in ((result, {}), (of_all, {"group": group})):
            with pytest.raises(ValueError, match="with the group= that exchange_samples was given"):
                wrong.gather_pool(**options)
