"""What every plan promises, and how close it comes to the best one."""

import itertools
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, milp

import torchfedshard as tfs

LABELS = np.repeat(np.arange(10), 6000)
RING = np.roll(np.eye(10, dtype=bool), 1, axis=1)
PRIVATE = np.arange(len(LABELS)) % 10 < 7
UPLINK = np.linspace(0.01, 0.1, 10)


def shards_of(table):
    """Return a partition with this clients x clusters table, and its labels."""
    table = np.asarray(table)
    labels = np.repeat(np.tile(np.arange(table.shape[1]), len(table)), table.ravel())
    members = np.split(np.arange(len(labels)), np.cumsum(table.sum(axis=1))[:-1])
    return tfs.Partition.from_indices(members), labels


def checked_plan(shards, labels, **limits):
    """Plan, assert every promise, and return the exchange and the partition after it."""
    exchange = tfs.plan_exchange(shards, labels, **limits)
    after = exchange.apply()
    assert after.sizes.tolist() == shards.sizes.tolist()
    assert np.array_equal(np.sort(np.concatenate(after)), np.sort(np.concatenate(shards)))
    assert 0 <= exchange.skew_bound <= after.skew(labels) <= shards.skew(labels)
    assert exchange.num_moved == 0 or after.skew(labels) < shards.skew(labels)
    assert exchange.num_moved <= limits.get("max_moves", np.inf)
    assert exchange.latency <= limits.get("max_latency", np.inf)
    assert len(exchange.pool()) == 0
    if "links" in limits:
        assert np.asarray(limits["links"])[exchange.moves[:, 0], exchange.moves[:, 1]].all()
    if "private" in limits:
        private = np.asarray(limits["private"])
        for old, new in zip(shards, exchange.apply(seed=1), strict=True):
            assert np.isin(old[private[old]], new).all()
    # from_moves refuses a client that sends what it did not hold, and sorts the rows.
    again = tfs.Exchange.from_moves(shards, labels, exchange.moves, private=limits.get("private"))
    assert exchange.moves.dtype == np.int64
    assert np.array_equal(again.moves, exchange.moves)
    return exchange, after


def binding_limit(exchange):
    return str(exchange).splitlines()[-1].removeprefix("  binding limit").strip()


def best_plan(shards, labels, limits, *, whole):
    """Return the least skew and its fewest moves, with a variable for each route and cluster."""
    held, size = shards.counts(labels), len(labels)
    clients, clusters = held.shape
    free = ~limits.get("private", np.zeros(size, dtype=bool))
    movable = [((labels[m] == k) & free[m]).sum() for m in shards for k in np.unique(labels)]
    links = limits.get("links", np.ones((clients, clients), dtype=bool))
    flows = list(itertools.product(np.argwhere(links), range(clusters)))
    leaving, arriving = np.zeros((2, held.size, len(flows) + held.size))
    for column, ((sender, receiver), cluster) in enumerate(flows):
        leaving[sender * clusters + cluster, column] = 1
        arriving[receiver * clusters + cluster, column] = 1
    surplus = np.eye(held.size, len(flows) + held.size, len(flows))
    by_client = np.kron(np.eye(clients), np.ones(clusters))
    seconds = limits.get("uplink", np.ones(clients))[:, None] * (by_client @ leaving)
    even = np.outer(held.sum(axis=1), held.sum(axis=0)) / size
    result = milp(
        surplus.sum(axis=0) + 1e-4 * whole * leaving.sum(axis=0),
        integrality=whole * leaving.sum(axis=0),
        constraints=[
            LinearConstraint(arriving - leaving - surplus, ub=(even - held).ravel()),
            LinearConstraint(by_client @ (arriving - leaving), 0, 0),
            LinearConstraint(leaving, ub=movable),
            LinearConstraint(leaving.sum(axis=0), ub=limits.get("max_moves", np.inf)),
            LinearConstraint(seconds, ub=limits.get("max_latency", np.inf)),
        ],
        options={"mip_rel_gap": 0},
    )
    return (surplus @ result.x).sum() / size, round((leaving @ result.x).sum())


def random_case(seed, most_clients, most_clusters, most_samples):
    generator = np.random.default_rng(seed)
    shape = generator.integers(2, [most_clients + 1, most_clusters + 1])
    table = generator.integers(most_samples + 1, size=shape) * (generator.random(shape) < 0.6)
    table[0, 0] += 1
    shards, labels = shards_of(table)
    limits = {
        "max_moves": int(generator.integers(len(labels) // 2 + 2)),
        "max_latency": float(generator.integers(2 * len(labels) // len(shards) + 2)),
        "uplink": generator.choice([0, 1, 2, 4], len(shards)),
        "links": generator.random((len(shards), len(shards))) < 0.7,
        "private": generator.random(len(labels)) < 0.3,
    }
    if seed % 3 == 0:
        return shards, labels, {"max_moves": limits["max_moves"]}
    return shards, labels, {name: limits[name] for name in limits if generator.random() < 0.6}


@pytest.mark.parametrize("seed", range(90))
def test_tiny_plans_equal_the_exact_integer_program(seed):
    shards, labels, limits = random_case(seed, 4, 4, 8)
    exchange, after = checked_plan(shards, labels, **limits)
    least_skew, fewest_moves = best_plan(shards, labels, limits, whole=True)
    assert after.skew(labels) == pytest.approx(least_skew, abs=1e-6)
    assert exchange.num_moved == fewest_moves
    relaxed_skew, _ = best_plan(shards, labels, limits, whole=False)
    assert relaxed_skew - 1e-6 <= exchange.skew_bound <= least_skew + 1e-6


@pytest.mark.parametrize("seed", range(60))
def test_plans_end_within_the_rounding_slack(seed):
    shards, labels, limits = random_case(seed, 14, 14, [1, 4, 300, 300][seed % 4])
    exchange, after = checked_plan(shards, labels, **limits)
    slack = shards.counts(labels).size / 2 / len(labels)
    assert after.skew(labels) <= exchange.skew_bound + slack


@pytest.mark.parametrize("scheme", ["shards", "dirichlet"])
@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_moves": 601},
        {"max_moves": 30_000},
        {"max_latency": 7.3, "uplink": UPLINK},
        {"links": RING},
        {"links": RING | RING.T, "max_moves": 3001},
        {"private": PRIVATE},
        {
            "max_moves": 7777,
            "max_latency": 50,
            "uplink": UPLINK,
            "links": ~RING,
            "private": PRIVATE,
        },
    ],
    ids=lambda limits: "-".join(limits) or "unlimited",
)
def test_60000_samples_end_within_0_002_of_the_bound(scheme, limits):
    if scheme == "shards":
        shards = tfs.partition.sorted_shards(LABELS, 10)
    else:
        shards = tfs.partition.dirichlet(LABELS, 10, alpha=0.1)
    exchange, after = checked_plan(shards, LABELS, **limits)
    assert exchange.num_moved > 0
    assert after.skew(LABELS) <= exchange.skew_bound + 0.002
    assert np.array_equal(tfs.plan_exchange(shards, LABELS, **limits).moves, exchange.moves)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limits", [{}, {"private": PRIVATE}], ids=["budget", "solver"])
def test_600_moves_give_every_client_every_class_evenly(seed, limits):
    shards = tfs.partition.sorted_shards(LABELS, 10, seed=seed)
    _, after = checked_plan(shards, LABELS, max_moves=600, **limits)
    filled = after.counts(LABELS)[shards.counts(LABELS) == 0]
    assert 6 <= filled.min() <= filled.max() <= 9


@pytest.mark.parametrize("max_moves", [20, 50, 80])
@pytest.mark.parametrize("limits", [{}, {"private": PRIVATE}], ids=["budget", "solver"])
def test_each_move_of_a_small_budget_fills_a_missing_class(max_moves, limits):
    shards = tfs.partition.pathological(LABELS, 10, classes_per_client=2)
    _, after = checked_plan(shards, LABELS, max_moves=max_moves, **limits)
    assert np.count_nonzero(after.counts(LABELS)) == 20 + max_moves


def test_a_small_client_gets_its_missing_classes_before_a_large_one_gets_more():
    shards, labels = shards_of([[9000, 10, 10], [10, 9000, 10], [10, 10, 9000], [12, 0, 0]])
    _, after = checked_plan(shards, labels, max_moves=30)
    assert after.counts(labels).all()


@pytest.mark.parametrize("limits", [{}, {"max_latency": 5}], ids=["budget", "solver"])
def test_a_second_plan_finds_nothing_to_do(limits):
    shards, labels = shards_of([[7, 0, 1], [0, 5, 2], [1, 1, 6], [3, 0, 0]])
    exchange, after = checked_plan(shards, labels)
    assert exchange.num_moved > 0
    assert checked_plan(after, labels, **limits)[0].num_moved == 0


def test_a_client_relays_from_its_own_samples():
    # Clients 0 and 2 are not linked, and client 1, between them, has nothing to gain.
    shards, labels = shards_of([[8, 0], [3, 3], [0, 8]])
    line = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    exchange, after = checked_plan(shards, labels, links=line)
    assert after.counts(labels).tolist() == [[5, 3], [3, 3], [3, 5]]
    assert exchange.moves[exchange.moves[:, 0] == 1, 3].tolist() == [3, 3]
    assert binding_limit(exchange) == "links"


def test_one_way_links_need_a_whole_cycle():
    shards, labels = shards_of(6 * np.eye(3, dtype=int))
    ring = np.roll(np.eye(3, dtype=bool), 1, axis=1)
    moved = [checked_plan(shards, labels, links=ring, max_moves=n)[0].num_moved for n in (2, 3, 5)]
    assert moved == [0, 3, 3]
    assert checked_plan(shards, labels, links=np.triu(np.ones((3, 3))))[0].num_moved == 0


def gains(shards, labels, budgets, **limits):
    afters = (checked_plan(shards, labels, max_moves=n, **limits)[1] for n in budgets)
    return np.array([shards.skew(labels) - after.skew(labels) for after in afters]) * len(labels)


def ring_with_extra_links(clients, extra, seed):
    links = np.roll(np.eye(clients, dtype=bool), 1, axis=1)
    links[tuple(np.random.default_rng(seed).integers(clients, size=(2, extra)))] = True
    return links


def test_a_larger_budget_is_no_worse_on_a_ring_with_extra_links():
    labels = np.arange(6000) % 10
    shards = tfs.partition.dirichlet(labels, 100, alpha=0.1, seed=2)
    gained = gains(shards, labels, [3, 6, 7, 8], links=ring_with_extra_links(100, 100, 2))
    assert gained == pytest.approx([3, 6, 6, 6])


def test_a_larger_budget_is_no_worse_where_moves_mend_part_of_a_sample():
    labels = np.arange(300) % 10
    shards = tfs.partition.dirichlet(labels, 10, alpha=0.1)
    assert np.diff(gains(shards, labels, [165, 166, 167, 180, 181, 182])).min() > -1e-9


def test_the_one_short_cycle_of_a_large_ring_is_found():
    # The whole ring gains 1 a move. The cycle of 4 gains less, as two of its clients only relay.
    table = 6 * np.eye(2, dtype=int)[np.arange(1200) % 2]
    links = np.roll(np.eye(1204, dtype=bool), 1, axis=1)
    links[1199], links[1203] = np.arange(1204) == 0, np.arange(1204) == 1200
    shards, labels = shards_of([*table, [6, 0], [3, 3], [0, 6], [3, 3]])
    assert gains(shards, labels, [3, 4, 9], links=links) == pytest.approx([0, 2, 4])


def test_a_large_network_with_many_fractions_is_rounded_within_its_limits():
    generator = np.random.default_rng(0)
    shards, labels = shards_of(generator.integers(3, size=(160, 20)) ** 2)
    links = generator.random((160, 160)) < 0.02
    exchange, after = checked_plan(shards, labels, links=links, max_latency=15, max_moves=2001)
    gained = shards.skew(labels) - after.skew(labels)
    assert gained > 0.85 * (shards.skew(labels) - exchange.skew_bound)


@pytest.mark.parametrize(
    ("max_latency", "seconds", "sent"),
    [
        (0.3, 0.1, 2),  # 3 * 0.1 > 0.3
        (1.7, 0.1, 16),  # 1.7 / 0.1 == 17, yet 17 * 0.1 > 1.7
        (4.3, 0.1, 43),  # 4.3 / 0.1 < 43, yet 43 * 0.1 == 4.3
        (0, 0, 50),
        (0, 5e-324, 0),
        (1e308, 5e-324, 50),
        (1e308, 1e308, 1),
    ],
)
def test_latency_holds_and_is_used_up_in_floating_point(max_latency, seconds, sent):
    shards, labels = shards_of([[100, 0], [0, 100]])
    exchange, _ = checked_plan(shards, labels, max_latency=max_latency, uplink=[seconds, 0])
    assert exchange.num_moved == 2 * sent


@pytest.mark.parametrize(
    "limits",
    [
        {"max_moves": 0},
        {"max_moves": 1},
        {"max_moves": 1, "max_latency": 2},
        {"max_latency": 0},
        {"links": np.eye(2)},
        {"links": np.zeros((2, 2))},
        {"private": [True] * 12},
        {"private": [True] * 6 + [False] * 6},
    ],
)
def test_limits_that_allow_no_swap_give_an_empty_plan(limits):
    shards, labels = shards_of([[6, 0], [0, 6]])
    exchange, after = checked_plan(shards, labels, **limits)
    assert after == shards
    assert binding_limit(exchange) == next(iter(limits))


@pytest.mark.parametrize(
    "table", [[[3, 4]], [[3], [4]], [[0, 0], [3, 4]], [[0], [0]], [[2, 4], [1, 2]]]
)
@pytest.mark.parametrize("limits", [{}, {"max_moves": 2}, {"max_latency": 1}])
def test_nothing_moves_where_there_is_no_skew(table, limits):
    exchange, _ = checked_plan(*shards_of(table), **limits)
    assert (exchange.num_moved, exchange.skew_bound, binding_limit(exchange)) == (0, 0, "none")


@pytest.mark.parametrize("limits", [{}, {"max_latency": 2}])
def test_empty_clients_and_clusters_that_nobody_holds(limits):
    shards = tfs.Partition.from_indices([[], [0, 1, 2, 3], [], [5, 6, 7, 8]])
    labels = ["cat"] * 4 + ["cow"] + ["dog"] * 4
    exchange, _ = checked_plan(shards, labels, **limits)
    assert exchange.moves.tolist() == [[1, 3, 0, 2], [3, 1, 2, 2]]


def test_the_dry_run_names_the_limits_that_bind():
    shards = tfs.partition.pathological(LABELS, 10, classes_per_client=2)

    def binding(**limits):
        return binding_limit(tfs.plan_exchange(shards, LABELS, **limits))

    assert binding() == binding(max_moves=48_000) == binding(max_latency=5000) == "none"
    assert binding(max_moves=47_000) == binding(max_moves=600, max_latency=100) == "max_moves"
    assert binding(max_moves=6000, max_latency=100, private=PRIVATE) == "max_latency"
    assert binding(max_latency=5000, private=PRIVATE) == "private"
    assert str(tfs.plan_exchange(shards, LABELS, max_latency=30, uplink=[0.5] * 10)) == (
        "Exchange among 10 clients, 10 clusters\n"
        "  moves          600 of 60,000 samples\n"
        "  latency        30 s\n"
        "  skew           0.8000 before, 0.7900 after (bound 0.7900)\n"
        "  binding limit  max_latency"
    )


def test_arguments_may_be_tensors_and_are_left_alone():
    shards, labels = shards_of([[6, 0, 0], [0, 6, 0], [0, 0, 6]])
    limits = {
        "max_moves": np.int64(6),
        "max_latency": np.float32(3),
        "uplink": np.ones(3),
        "links": np.array([[True, True, False], [True, True, True], [True, True, False]]),
        "private": np.arange(18) % 2 == 0,
    }
    saved = pickle.dumps(limits)
    exchange, _ = checked_plan(shards, labels, **limits)
    assert pickle.dumps(limits) == saved
    tensors = {name: torch.as_tensor(value) for name, value in limits.items()}
    assert tfs.plan_exchange(shards, torch.tensor(labels), **tensors).apply() == exchange.apply()
    assert str(pickle.loads(pickle.dumps(exchange))) == str(exchange)


@pytest.mark.parametrize(
    ("limits", "error", "message"),
    [
        ({"max_moves": -1}, ValueError, "max_moves must be at least 0, not -1"),
        ({"max_moves": 1.0}, ValueError, "max_moves must be an integer, or a fraction .* not 1.0"),
        ({"max_latency": -1}, ValueError, "max_latency must be at least 0"),
        ({"max_latency": np.nan}, ValueError, "max_latency must be finite"),
        ({"uplink": [1]}, ValueError, r"uplink must have shape \(2,\)"),
        ({"uplink": [1, -1]}, ValueError, r"uplink\[1\] is -1"),
        ({"links": [(0, 1)]}, ValueError, r"links must have shape \(2, 2\)"),
        ({"links": [[0, 0.5], [1, 0]]}, ValueError, r"links\[0\]\[1\] is 0.5"),
        ({"private": [0, 3]}, TypeError, "private must be a boolean mask"),
        ({"private": [True]}, ValueError, "private has 1 entries"),
    ],
)
def test_bad_limits_are_refused_even_with_nothing_to_plan(limits, error, message):
    with pytest.raises(error, match=message):
        tfs.plan_exchange(*shards_of([[1, 1], [1, 1]]), **limits)


def test_problems_too_large_for_the_solver_are_refused():
    shards = tfs.partition.sorted_shards(LABELS, 2001)
    for limits in ({"max_latency": 1}, {"private": PRIVATE}):
        with pytest.raises(ValueError, match=r"at most 20,000 clients x clusters, not 2,001 x 10"):
            tfs.plan_exchange(shards, LABELS, **limits)
    with pytest.raises(ValueError, match=r"at most 50,000 links x clusters, not 9,800 x 10"):
        tfs.plan_exchange(shards[:100], LABELS, links=~np.eye(100, dtype=bool)[::-1])
    # Limits that no plan could break need no solver.
    loose = {"max_latency": 100, "private": np.zeros(len(LABELS), dtype=bool)}
    assert tfs.plan_exchange(shards, LABELS, max_moves=1000, **loose).num_moved >= 999


def test_100000_clients_take_memory_in_proportion_to_their_table():
    labels = np.arange(3_100_000) % 62
    shards = tfs.partition.sorted_shards(labels, 100_000)
    tracemalloc.start()
    try:
        exchange = tfs.plan_exchange(shards, labels, max_moves=300_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * 100_000 * 62
    after = exchange.apply()
    assert np.array_equal(after.sizes, shards.sizes)
    assert 299_990 < exchange.num_moved <= 300_000
    # Clients have 30 to 32 samples, so a move mends at most 32 / 62 of a sample.
    gained = (shards.skew(labels) - after.skew(labels)) * len(labels)
    assert gained == pytest.approx(exchange.num_moved * 32 / 62)


def test_more_clusters_than_clients():
    labels = np.arange(40_000) % 2000
    shards = tfs.partition.sorted_shards(labels, 4)
    exchange, after = checked_plan(shards, labels, max_moves=6000)
    assert after.skew(labels) == pytest.approx(exchange.skew_bound, abs=1e-4)
    assert np.count_nonzero(after.counts(labels)) >= 2000 + 5990


def test_a_budget_imports_no_solver_and_nothing_imports_torch_or_prints():
    script = """if True:
        import sys
        import torchfedshard as tfs
        labels = list(range(10)) * 100
        shards = tfs.partition.sorted_shards(labels, 10)
        tfs.plan_exchange(shards, labels, max_moves=101)
        assert "scipy" not in sys.modules
        tfs.plan_exchange(shards, labels, max_moves=101, max_latency=12)
        assert "scipy" in sys.modules and "torch" not in sys.modules
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
