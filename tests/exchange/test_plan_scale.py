"""Large plans: their other methods, their refusals, and Ctrl-C."""

import os
import select
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

import torchfedshard as tfs
from torchfedshard.exchange._planner import linear_program, rebalance, solver


def skewed(clients, clusters, samples_a_cell, seed=0):
    labels = np.arange(samples_a_cell * clients * clusters) % clusters
    return tfs.partition.dirichlet(labels, clients, alpha=0.1, seed=seed), labels


def outcome(shards, labels, **limits):
    exchange = tfs.plan_exchange(shards, labels, **limits)
    after = exchange.apply()
    assert np.array_equal(after.sizes, shards.sizes)
    return exchange, after.skew(labels) * len(labels), after.counts(labels)


def test_maximum_flows_plan_as_well_as_paths_and_leave_them_little(monkeypatch):
    shards, labels = skewed(150, 150, 5)
    pushes, push = [], rebalance._push
    monkeypatch.setattr(rebalance, "_push", lambda *given: pushes.append(1) or push(*given))
    _, by_flows, flow_table = outcome(shards, labels, max_moves=30_000)
    num_pushes = len(pushes)
    monkeypatch.setattr(rebalance, "_MAX_ROWS_BY_PATHS", 150)
    _, by_paths, path_table = outcome(shards, labels, max_moves=30_000)
    assert by_flows == pytest.approx(by_paths)
    assert np.count_nonzero(flow_table) >= np.count_nonzero(path_table)
    assert len(pushes) > 5 * num_pushes


@pytest.mark.parametrize("seed", range(12))
def test_the_minimum_cost_flow_equals_the_full_program(seed, monkeypatch):
    shards, labels = skewed(12, 6, 20, seed)
    generator = np.random.default_rng(seed)
    limits = {"private": generator.random(len(labels)) < [0.1, 0.6, 0.9][seed % 3]}
    if seed % 2:
        limits |= {"max_latency": 40, "uplink": generator.uniform(0.5, 2, 12)}
    if seed % 4 > 1:
        limits["max_moves"] = 100
    full, full_surplus, full_table = outcome(shards, labels, **limits)
    monkeypatch.setattr(linear_program, "_MAX_SMALL_CELLS", 0)
    flow, flow_surplus, flow_table = outcome(shards, labels, **limits)
    assert flow_surplus == pytest.approx(full_surplus, abs=1e-3)
    assert flow.num_moved == full.num_moved
    assert np.count_nonzero(flow_table) == np.count_nonzero(full_table)
    assert flow_surplus - 1 < flow.skew_bound * len(labels) <= flow_surplus
    assert str(flow).splitlines()[-1] == str(full).splitlines()[-1]


def test_a_child_process_gives_the_same_plan(monkeypatch, capfd):
    shards, labels = skewed(12, 6, 20)
    limits = {"max_latency": 30, "max_moves": 101}
    here = tfs.plan_exchange(shards, labels, **limits)
    monkeypatch.setattr(solver, "_SECONDS_IN_PROCESS", 1e-9)
    assert np.array_equal(tfs.plan_exchange(shards, labels, **limits).moves, here.moves)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("size", "limits", "message"),
    [
        (6_000, {"max_latency": 1}, "20,000 clients x clusters, not 6,000 x 6,000; pass max_moves"),
        (100_000, {"max_latency": 1}, "20,000 clients x clusters, not 100,000 x 100,000; use"),
        (100_000, {"private": np.arange(200_000) < 1}, "20,000 clients x clusters"),
        (100_000, {"max_moves": 10}, "100,000,000 clients x clusters"),
        (3_000, {"links": np.tri(3_000, dtype=bool)}, "20,000 clients x clusters"),
    ],
)
def test_a_refusal_comes_before_any_large_table(size, limits, message):
    labels = np.arange(2 * size) % size
    shards = tfs.partition.iid(labels, size)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            tfs.plan_exchange(shards, labels, **limits)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_too_many_clients_need_no_plan_if_there_is_no_skew():
    labels = np.arange(100_000) % 2
    shards = tfs.Partition.from_indices(np.arange(100_000).reshape(-1, 2))
    assert tfs.plan_exchange(shards, labels, max_latency=1).num_moved == 0


INTERRUPTED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
import numpy as np, scipy.optimize, torchfedshard as tfs
clients, clusters, size = {sizes}
labels = np.arange(size) % clusters
shards = tfs.partition.dirichlet(labels, clients, alpha=0.1)
ring = np.roll(np.eye(clients, dtype=bool), 1, axis=1)
print(flush=True)
try:
    tfs.plan_exchange(shards, labels, {limits})
except KeyboardInterrupt:
    print("stopped", flush=True)
"""


@pytest.mark.parametrize(
    ("sizes", "limits"),
    [
        ((2000, 10, 600_000), "links=ring | ring.T, max_latency=15, max_moves=20_000"),
        ((1000, 1000, 1_000_000), "max_moves=600_000"),
        ((8000, 10, 600_000), "links=np.arange(8000) // 4, compute=1 + np.arange(8000) % 7"),
    ],
    ids=["solver", "budget", "groups"],
)
def test_ctrl_c_stops_a_long_plan_and_its_child(sizes, limits):
    command = [sys.executable, "-c", INTERRUPTED.format(sizes=sizes, limits=limits)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            job.stdout.readline()
            time.sleep(1.2)
            os.killpg(job.pid, signal.SIGINT)  # As a terminal sends it.
            # A machine with more work than cores stretches the second.
            stretch = max(os.getloadavg()[0] / os.cpu_count(), 1)
            assert select.select([job.stdout], [], [], stretch)[0]
            assert job.communicate(timeout=10) == (b"stopped\n", b"")
            with pytest.raises(ProcessLookupError):
                os.killpg(job.pid, 0)
        finally:
            job.kill()
