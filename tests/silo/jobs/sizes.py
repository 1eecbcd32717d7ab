"""Plans that change sizes, against shared storage, and what the ranks learn of them."""

import numpy as np
import pytest
from markers import recording_traffic
from pool import PRIVATE, exchange_own_part
from results import LABELS, WORDS, skewed
from silo_job import assert_as_on_shared_storage, raises_on

import torchfedshard as tfs

COMPUTE = np.array([0.1, 0.7, 0.25])


def check_plans_are_those_of_shared_storage(rank, world_size, folder):
    shards = skewed(world_size)
    for limits in (
        {"compute": COMPUTE},
        {"compute": COMPUTE, "max_moves": 0.1, "private": PRIVATE, "min_size": 5},
        {"compute": COMPUTE, "max_round_time": 20, "links": ["a", "a", "b"]},
        {"sizes": "free", "max_latency": 9, "downlink": [1, 0, 2]},
        {"sizes": np.roll(shards.sizes, 1)},
    ):
        exchange = tfs.plan_exchange(shards, LABELS, **limits)
        own = {"compute": COMPUTE[rank]} if "compute" in limits else {}
        result = exchange_own_part(WORDS, shards, **limits | own)
        assert_as_on_shared_storage(result, WORDS, LABELS, shards, exchange)
        assert result.sizes.tolist() != shards.sizes.tolist()
        lines = [line.partition(" (bound")[0] for line in str(exchange).splitlines()[3:]]
        assert str(result).splitlines() == [repr(result), *lines]


def check_the_result_and_its_store_say_what_bound_the_plan(rank, world_size, folder):
    own = (range(10), [rank] * 10)
    result = tfs.exchange_samples(*own, private=[rank > 0] * 10, store=folder)
    assert len(result.sent) == 0
    assert str(result).endswith("\n  binding limit  private")
    assert str(tfs.open_store(folder, range(10))) == str(result)

    result = tfs.exchange_samples(*own, private=[rank > 0] * 10, sizes="free")
    assert result.sizes[0] < 10


def check_only_the_planner_is_sent_a_speed(rank, world_size, folder):
    speed = COMPUTE[rank] * 1.0123456789
    with recording_traffic() as traffic:
        tfs.exchange_samples(range(10), [0] * 10, compute=speed)
    assert traffic.count(speed.tobytes()) == 1
    assert str(speed)[:9].encode() not in traffic


def check_what_is_refused(rank, world_size, folder):
    def exchange(**options):
        return tfs.exchange_samples(range(10), [0] * 10, **options)

    for options, message in (
        ({"compute": 1 if rank else None}, "compute is None on rank 0 but 'given' on rank 1"),
        ({"sizes": [10, 10 + rank, 10]}, r"sizes is '\[10, 10, 10\]' on rank 0"),
        ({"downlink": [rank] * 3}, "downlink is .* on rank 1"),
        ({"links": [0, 0, rank]}, "links is None on rank 0"),
        ({"compute": 1, "copy": True}, "leave copy out"),
        ({"compute": 1, "transition": [[0] * 3]}, "compute limits the planner"),
        ({"max_round_time": 5}, "needs compute"),
        ({"links": [0, 1, 2], "pool_size": 9}, "forbids that route"),
    ):
        with pytest.raises(ValueError, match=message):
            exchange(**options)
    for speed in (0, -1, np.nan):
        with raises_on(2, ValueError, "compute must be"):
            exchange(compute=speed if rank == 2 else 1)
    with raises_on(0, ValueError, "from client 1.* takes 16.0 s"):
        exchange(compute=1 + (rank == 1), max_round_time=12, max_moves=2)
