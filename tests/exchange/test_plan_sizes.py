"""Plans that change sizes or fall into groups, against programs that are written out in full."""

import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

import torchfedshard as tfs


def shards_of(table):
    """Return a partition with this clients x clusters table, and its labels."""
    table = np.asarray(table)
    labels = np.repeat(np.tile(np.arange(table.shape[1]), len(table)), table.ravel())
    members = np.split(np.arange(len(labels)), np.cumsum(table.sum(axis=1))[:-1])
    return tfs.Partition.from_indices(members), labels


def table_of(links, clients):
    links = np.ones((clients, clients), dtype=bool) if links is None else np.asarray(links)
    return (links[:, None] == links if links.ndim == 1 else links) & ~np.eye(clients, dtype=bool)


def checked_plan(shards, labels, **limits):
    """Plan, assert every promise, and return the exchange and the partition after it."""
    exchange = tfs.plan_exchange(shards, labels, **limits)
    after, clients = exchange.apply(seed=0), len(shards)
    sender, receiver, _, count = exchange.moves.T
    sent, received = (np.bincount(end, count, clients) for end in (sender, receiver))
    seconds = sent * limits.get("uplink", 1) + received * limits.get("downlink", 0)
    assert exchange.latency == seconds.max() <= limits.get("max_latency", np.inf)
    assert exchange.num_moved <= limits.get("max_moves", np.inf)
    assert table_of(limits.get("links"), clients)[sender, receiver].all()
    assert (after.sizes >= np.minimum(shards.sizes, limits.get("min_size", 1))).all()
    assert 0 <= exchange.skew_bound <= after.skew(labels)
    if "compute" in limits:
        slowest = (after.sizes * limits["compute"]).max()
        assert exchange.round_time == slowest <= limits.get("max_round_time", np.inf)
    else:
        assert exchange.round_time is None
        if not isinstance(sizes := limits.get("sizes", shards.sizes), str):
            assert after.sizes.tolist() == list(sizes)
    # from_moves refuses a client that sends what is private or not its own, and sorts the rows.
    again = tfs.Exchange.from_moves(shards, labels, exchange.moves, private=limits.get("private"))
    assert np.array_equal(again.moves, exchange.moves)
    return exchange, after


def binding_limit(exchange):
    return str(exchange).splitlines()[-1].removeprefix("  binding limit").strip()


class FullProgram:
    """The variables: each route and cluster, each cell's surplus and its count, and the round."""

    def __init__(self, shards, labels, limits, *, whole):
        held, self.size, self.limits = shards.counts(labels), len(labels), limits
        (clients, clusters), sizes = held.shape, shards.sizes
        is_free = ~limits.get("private", np.zeros(self.size, dtype=bool))
        movable = [((labels[m] == k) & is_free[m]).sum() for m in shards for k in np.unique(labels)]
        cells = np.arange(held.size).reshape(held.shape)
        routes = np.argwhere(table_of(limits.get("links"), clients))
        num_flows = len(routes) * clusters
        width = num_flows + 2 * held.size + 1
        leaving, arriving = (
            sparse.csr_matrix(
                (np.ones(num_flows), (cells[end].ravel(), np.arange(num_flows))), (held.size, width)
            )
            for end in routes.T
        )
        surplus, count = (sparse.eye(held.size, width, num_flows + at) for at in (0, held.size))
        by_client = sparse.kron(sparse.eye(clients), np.ones((1, clusters)))
        sent, received = by_client @ leaving, by_client @ arriving
        growth, mix = received - sent, held.sum(axis=0) / self.size
        uplink, downlink = (
            sparse.diags(np.ones(clients) * limits.get(name, default))
            for name, default in (("uplink", 1), ("downlink", 0))
        )
        least, most = np.minimum(sizes, limits.get("min_size", 1)) - sizes, np.inf
        if "compute" not in limits and not isinstance(limits.get("sizes"), str):
            most = limits.get("sizes", sizes) - sizes
            least = np.maximum(least, most)
        compute = limits.get("compute", np.zeros(clients))
        self.moves, self.surplus = (np.ones(held.size) @ rows for rows in (leaving, surplus))
        self.round, is_count = 1.0 * (np.arange(width) == width - 1), np.ones(held.size) @ count
        # Without relays, whole counts can be reached by whole flows, and are quicker to search.
        self.integrality = whole * (is_count + self.moves * (np.ndim(limits.get("links")) == 2))
        self.constraints = [
            LinearConstraint(
                arriving - leaving - sparse.kron(growth, mix[:, None]) - surplus,
                ub=(np.outer(sizes, mix) - held).ravel(),
            ),
            LinearConstraint(count - arriving + leaving, held.ravel(), held.ravel()),
            LinearConstraint(growth, lb=least),
            LinearConstraint(growth, ub=most),
            LinearConstraint(leaving, ub=movable),
            LinearConstraint(self.moves, ub=limits.get("max_moves", np.inf)),
            LinearConstraint(
                uplink @ sent + downlink @ received, ub=limits.get("max_latency", np.inf)
            ),
            LinearConstraint(
                sparse.diags(1.0 * compute) @ growth
                - sparse.csr_matrix(np.tile(self.round, (clients, 1))),
                ub=-compute * sizes,
            ),
        ]

    def minimize(self, costs, seconds=np.inf):
        return milp(
            costs,
            integrality=self.integrality,
            bounds=Bounds(0, np.where(self.round, seconds, np.inf)),
            constraints=self.constraints,
            options={"mip_rel_gap": 0},
        ).x

    def shortest_round(self):
        return self.minimize(self.round) @ self.round

    def best_within(self, seconds):
        """Return the least skew and its fewest moves, or ``None`` if there is no plan."""
        x = self.minimize(
            1e4 * self.surplus + self.integrality.any() * self.moves, seconds or np.inf
        )
        return None if x is None else (x @ self.surplus / self.size, round(x @ self.moves))


def random_case(seed, most_clients, most_clusters, most_samples):
    generator = np.random.default_rng(seed)
    clients, clusters = generator.integers(2, [most_clients + 1, most_clusters + 1])
    table = generator.integers(most_samples + 1, size=(clients, clusters))
    table *= generator.random(table.shape) < 0.6
    table[0, 0] += 1
    shards, labels = shards_of(table)
    limits = {
        "max_moves": int(generator.integers(len(labels) // 2 + 2)),
        "max_latency": float(generator.integers(3 * len(labels) // clients + 2)),
        "uplink": generator.choice([0, 1, 2, 4], clients),
        "downlink": generator.choice([0, 0.5, 1, 3], clients),
        "links": [generator.random((clients, clients)) < 0.6, generator.integers(2, size=clients)][
            generator.integers(2)
        ],
        "private": generator.random(len(labels)) < 0.3,
        "min_size": int(generator.choice([0, most_samples])),
    }
    limits = {name: limits[name] for name in limits if generator.random() < 0.55}
    compute = generator.integers(1, 9, clients)
    shift = generator.integers(2, size=clients) * (shards.sizes // 4)
    aims = [
        {"compute": compute},
        {"compute": compute},
        {"compute": compute, "max_round_time": int(0.9 * (compute * shards.sizes).max()) + 0.5},
        {"sizes": "free"},
        {"sizes": shards.sizes - shift + np.roll(shift, 1)},
    ]
    return shards, labels, limits | aims[seed % len(aims)]


@pytest.mark.parametrize("seed", range(60))
def test_tiny_plans_equal_the_exact_integer_program(seed):
    shards, labels, limits = random_case(seed, 4, 4, 8)
    program = FullProgram(shards, labels, limits, whole=True)
    shortest = round(program.shortest_round()) if "compute" in limits else None
    seconds = limits.get("max_round_time", shortest)
    if (best := program.best_within(seconds)) is None:
        remedy = f"takes {shortest}.0 s" if shortest else "pass other sizes"
        with pytest.raises(ValueError, match=rf"cannot be met: .*client \d.*{remedy}"):
            tfs.plan_exchange(shards, labels, **limits)
        return
    exchange, after = checked_plan(shards, labels, **limits)
    assert "max_round_time" in limits or exchange.round_time == shortest
    assert (after.skew(labels), exchange.num_moved) == pytest.approx(best, abs=1e-6)
    assert exchange.skew_bound <= best[0] + 1e-9


@pytest.mark.parametrize("seed", [seed for seed in range(30) if seed % 5 in (0, 1, 3)])
def test_larger_plans_come_near_the_relaxation(seed):
    shards, labels, limits = random_case(seed, 14, 10, 500)
    exchange, after = checked_plan(shards, labels, **limits)
    program = FullProgram(shards, labels, limits, whole=False)
    if "compute" in limits:
        assert exchange.round_time <= 1.01 * program.shortest_round()
    least_skew, _ = program.best_within(exchange.round_time)
    assert exchange.skew_bound >= least_skew - 1.1e-4
    assert after.skew(labels) <= least_skew + shards.counts(labels).size / 2 / len(labels)


def devices(num_users, num_classes=10):
    """Four devices a user. The later users are the less skewed, so a budget is worth less there."""
    generator = np.random.default_rng(0)
    alphas = np.repeat(np.geomspace(0.05, 20, num_users), 4)
    table = [generator.multinomial(400, generator.dirichlet([a] * num_classes)) for a in alphas]
    return *shards_of(table), np.arange(4 * num_users) // 4, generator.uniform(5, 40, len(table))


@pytest.mark.parametrize("aim", ["shortest round", "round that is enough", "same sizes"])
def test_groups_that_are_planned_apart_share_one_budget_well(aim, monkeypatch):
    shards, labels, users, compute = devices(24, num_classes=4)
    monkeypatch.setattr("torchfedshard.exchange._planner.problem._BATCH_SIZE", 64)
    limits = {"links": users, "max_moves": 4_000} | {
        "shortest round": {"compute": compute},
        "round that is enough": {"compute": compute, "max_round_time": 14_000},
        "same sizes": {"sizes": shards.sizes},
    }[aim]
    exchange, after = checked_plan(shards, labels, **limits)
    program = FullProgram(shards, labels, limits, whole=False)
    if aim == "shortest round":
        assert exchange.round_time <= 1.01 * program.shortest_round()
    least_skew, _ = program.best_within(limits.get("max_round_time", exchange.round_time))
    assert least_skew - 1e-3 <= exchange.skew_bound <= after.skew(labels) <= least_skew + 2e-3
    assert "max_moves" in binding_limit(exchange)


def test_the_size_limit_applies_to_each_group():
    shards, labels, users, _ = devices(80)
    links = table_of(users % 10, 320)  # In all, 9,920 links x 10 clusters.
    exchange, after = checked_plan(shards, labels, links=links, max_moves=5_000)
    assert (shards.skew(labels) - after.skew(labels)) * len(labels) > 4_990
    assert after.skew(labels) == pytest.approx(exchange.skew_bound, abs=1e-4)
    shards, labels, users, _ = devices(510)
    with pytest.raises(ValueError, match=r"at most 20,000 clients x clusters, not 2,036 x 10"):
        tfs.plan_exchange(shards, labels, links=np.minimum(users, 1))


def test_rings_within_groups_shorten_the_round_by_relays():
    shards, labels, users, compute = devices(40, num_classes=6)
    each = np.arange(len(users))
    rings = (users[:, None] == users) & ((each[:, None] + 1) % 4 == each % 4)
    limits = {"links": rings, "compute": compute, "max_moves": 12_000}
    exchange, after = checked_plan(shards, labels, **limits)
    program = FullProgram(shards, labels, limits, whole=False)
    assert exchange.round_time <= 1.01 * program.shortest_round()
    assert after.skew(labels) <= program.best_within(exchange.round_time)[0] + 2e-3


@pytest.mark.parametrize("has_compute", [False, True])
def test_labels_link_clients_as_their_table_does(has_compute):
    shards, labels, users, compute = devices(3)
    names = [("zoe", "amy", "max")[user] for user in np.roll(users, 2)]
    limits = {"max_moves": 300} | ({"compute": compute} if has_compute else {})
    by_table, _ = checked_plan(shards, labels, links=table_of(names, 12), **limits)
    for links in (names, torch.tensor(np.roll(users, 2))):
        assert np.array_equal(
            checked_plan(shards, labels, links=links, **limits)[0].moves, by_table.moves
        )


def test_a_downlink_adds_to_latency_when_sizes_stay():
    shards, labels = shards_of([[100, 0], [0, 100]])
    exchange, _ = checked_plan(shards, labels, max_latency=30, uplink=[1, 2], downlink=[2, 0.5])
    assert exchange.num_moved == 20


@pytest.mark.parametrize("links", [None, [[0, 1, 0], [1, 0, 1], [0, 1, 0]]])
@pytest.mark.parametrize("max_latency", [0.3, 0.6, 0.7, 1.2])
def test_latency_with_a_downlink_holds_in_floating_point(links, max_latency):
    shards, labels = shards_of([[20, 0], [0, 10], [0, 4]])
    speeds = {"uplink": np.full(3, 0.1), "downlink": np.full(3, 0.1), "max_latency": max_latency}
    exchange, _ = checked_plan(shards, labels, compute=[3, 1, 1], links=links, **speeds)
    assert exchange.round_time == 3 * (20 - max(n for n in range(20) if n * 0.1 <= max_latency))


@pytest.mark.parametrize(("share", "moves"), [(0.29, 87), (1 / 3, 100), (0.0, 0), (0.0099, 2)])
def test_a_float_is_a_share_of_all_samples(share, moves):
    shards, labels = shards_of([[290], [10]])
    assert tfs.plan_exchange(shards, labels, compute=[1, 1], max_moves=share).num_moved == moves


def test_silos_that_send_nothing_receive_only_with_free_sizes():
    shards, labels = shards_of([[300, 300, 0], [0, 0, 600], [0, 0, 600]])
    limits = {"private": labels == 2, "max_moves": 40}
    stuck, _ = checked_plan(shards, labels, **limits)
    assert (stuck.num_moved, binding_limit(stuck)) == (0, "private")
    _, after = checked_plan(shards, labels, sizes="free", **limits)
    assert after.sizes[0] == 560
    assert after.counts(labels)[1:].all()


def test_free_sizes_give_every_client_every_class():
    labels = np.arange(60_000) % 10
    shards = tfs.partition.pathological(labels, 10, classes_per_client=2)
    _, after = checked_plan(shards, labels, sizes="free", max_moves=600)
    assert after.counts(labels).min() >= 4


@pytest.mark.parametrize("table", [[[0], [0]], [[3, 4]], [[2, 4], [1, 2]], [[0, 0], [3, 4]]])
def test_nothing_moves_without_a_gain(table):
    assert checked_plan(*shards_of(table), sizes="free", min_size=0)[0].num_moved == 0


def test_no_samples_take_no_time():
    assert checked_plan(*shards_of([[0], [0]]), compute=[1, 2])[0].round_time == 0


SLOW_AND_FAST = shards_of([[60, 0], [0, 30], [15, 15]])


@pytest.mark.parametrize(
    ("limits", "round_time", "binding"),
    [
        ({}, 54, "none"),
        ({"max_moves": 10}, 200, "max_moves"),
        ({"max_latency": 20}, 160, "max_latency"),
        ({"max_latency": 10, "uplink": [0] * 3, "downlink": [1] * 3}, 160, "max_latency"),
        ({"private": np.arange(120) < 45}, 180, "private"),
        ({"min_size": 30}, 120, "min_size"),
        ({"links": ["a", "a", "b"]}, 72, "links"),
        ({"links": [[0, 0, 0], [1, 0, 1], [1, 1, 0]]}, 240, "links"),
    ],
)
def test_the_dry_run_names_what_keeps_the_round_from_being_shorter(limits, round_time, binding):
    exchange, _ = checked_plan(*SLOW_AND_FAST, compute=[4, 1, 1], **limits)
    assert f"\n  round          240 s before, {round_time} s after\n" in str(exchange)
    assert binding_limit(exchange).split(", ")[0] == binding
    copy = pickle.loads(pickle.dumps(exchange))
    assert (str(copy), copy.round_time) == (str(exchange), round_time)


def test_a_round_that_is_enough_leaves_the_budget_to_skew():
    shards, labels = shards_of([[50, 50], [100, 0], [0, 100]])
    limits = {"compute": [2, 1, 1], "max_moves": 30}
    shortest, skewed = checked_plan(shards, labels, **limits)
    enough, mixed = checked_plan(shards, labels, max_round_time=190, **limits)
    assert (shortest.round_time, enough.round_time) == (140, 190)
    assert mixed.skew(labels) < skewed.skew(labels)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"compute": [1, 0, 1]}, r"compute\[1\] is 0.0; .* client 1 .* greater than 0"),
        ({"compute": [1, 1, -2]}, r"compute\[2\] is -2.0"),
        ({"compute": [np.nan, 1, 1]}, r"compute\[0\] is nan"),
        ({"compute": [1, np.inf, 1]}, r"compute\[1\] is inf"),
        ({"compute": 1.0}, r"compute must have shape \(3,\)"),
        ({"downlink": [0, -1, 0]}, r"downlink\[1\] is -1"),
        ({"compute": [1] * 3, "sizes": "free"}, "pass one or the other"),
        ({"max_round_time": 5}, "needs compute"),
        ({"compute": [1] * 3, "max_round_time": 0}, "max_round_time must be greater than 0"),
        ({"min_size": 5}, "min_size=5 has no effect"),
        ({"max_moves": np.nan}, "max_moves must be an integer, or a fraction"),
        ({"links": [0, 1]}, "one number or name for each client, not 2 values"),
        ({"links": [True, False, False]}, "not 3 values of bool"),
        ({"sizes": "any"}, "sizes must be one of 'free'"),
        ({"sizes": [60, 60]}, "one integer for each of the 3 clients"),
        ({"sizes": [121, -1, 0]}, r"sizes\[1\] must be at least 0"),
        (
            {"sizes": [40, 40, 41]},
            "client 0 and .* hold 120 samples, but could hold no fewer than 121",
        ),
        ({"sizes": [2**63 - 1, 2**63 - 1, 122]}, r"sizes\[0\] must be at most"),
        ({"sizes": [0, 60, 60]}, "min_size leaves client 0 at least 1 samples.* loosen min_size"),
        ({"sizes": [40] * 3, "private": np.arange(120) < 45}, "leaves client 0 at least 45"),
        ({"sizes": [40] * 3, "max_latency": 15}, "max_latency leaves client 0 at least 45"),
        (
            {"sizes": [40] * 3, "max_latency": 20, "downlink": [0, 0, 4]},
            "max_latency lets client 2 grow to at most 35",
        ),
        ({"sizes": [40] * 3, "max_moves": 19}, "20 moves, 20 of them from client 0, .* allows 19"),
        ({"sizes": [40] * 3, "links": [0, 0, 1]}, "client 0 .* hold 90 samples, .* loosen links"),
        ({"sizes": [40] * 3, "links": np.tri(3)}, "links leave client 0 with 60 samples"),
        (
            {"compute": [4, 1, 1], "max_round_time": 100, "max_moves": 10},
            "35 of them from client 0, .* The shortest round within the limits takes 200.0 s",
        ),
        (
            {"compute": [4, 1, 1], "max_round_time": 50},
            "client 0 .* no more than 112. .* takes 54.0 s",
        ),
    ],
)
def test_what_is_impossible_is_refused_with_what_would_be_possible(limits, message):
    with pytest.raises(ValueError, match=message):
        tfs.plan_exchange(*SLOW_AND_FAST, **limits)
