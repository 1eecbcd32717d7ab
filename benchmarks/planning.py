"""Measures how the planner's time grows with its table, and how long choosing samples takes.

python -m benchmarks.planning [--study NAME] [--only TEXT] [--root DIR]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import torchfedshard as tfs

Shape = tuple[int, int]
"""Clients and clusters."""
Limits = Callable[[int, int], dict[str, Any]]
"""From the numbers of clients and of samples to the keywords of ``plan_exchange``."""


def ring(num_clients: int) -> np.ndarray:
    """A one-way ring, with as many random links again."""
    links = np.roll(np.eye(num_clients, dtype=bool), 1, axis=1)
    links[tuple(np.random.default_rng(0).integers(num_clients, size=(2, num_clients)))] = True
    return links


def budget(share: float) -> Limits:
    return lambda clients, samples: {"max_moves": round(share * samples)}


def latency(clients: int, samples: int) -> dict[str, Any]:
    return {"max_latency": 0.05 * samples / clients, "uplink": np.linspace(0.5, 2, clients)}


def links(clients: int, samples: int) -> dict[str, Any]:
    return {"links": ring(clients)}


def private(clients: int, samples: int) -> dict[str, Any]:
    return {"private": np.random.default_rng(0).random(samples) < 0.5}


def together(*parts: Limits) -> Limits:
    return lambda *sizes: {name: limit for part in parts for name, limit in part(*sizes).items()}


def users(clients: int, samples: int) -> dict[str, Any]:
    return {"links": np.arange(clients) // 4}


def compute(clients: int, samples: int) -> dict[str, Any]:
    return {"compute": np.random.default_rng(0).uniform(0.005, 0.04, clients)}


BUDGET_STEPS = [
    ((100, 100), (1000, 100)),
    ((100, 1000), (1000, 1000)),
    ((350, 1000), (3500, 1000)),
    ((3500, 100), (3500, 1000)),
]
"""The target is at most 20x for each step."""
SOLVER_STEPS = [((200, 10), (2000, 10)), ((200, 10), (200, 100))]
"""The target is at most 30x."""
GROUP_STEPS = [((1000, 10), (10_000, 10))]
"""The targets are at most 15x, and under a minute on 2 cores."""
STUDIES: dict[str, tuple[list[tuple[Shape, Shape]], dict[str, tuple[int, Limits]]]] = {
    "budget": (
        BUDGET_STEPS,
        {
            "5% may move, 5 samples a cell": (5, budget(0.05)),
            "5% may move, 1 sample a cell": (1, budget(0.05)),
            "60% may move, 1 sample a cell": (1, budget(0.6)),
            "No limit, 5 samples a cell": (5, together()),
        },
    ),
    "solver": (
        SOLVER_STEPS,
        {
            "`max_latency`": (30, latency),
            "`private`": (30, private),
            "`links`": (30, links),
            "`links`, 5% may move": (30, together(links, budget(0.05))),
            "All four": (30, together(latency, private, links, budget(0.03))),
        },
    ),
    "groups": (
        GROUP_STEPS,
        {
            "`compute`, 5% may move": (30, together(users, compute, budget(0.05))),
            "`compute`, no limit": (30, together(users, compute)),
            "Same sizes, 5% may move": (30, together(users, budget(0.05))),
        },
    ),
}
"""Pairs of shapes, ten times apart; and by name, the samples a cell and the limits."""


def seconds(call: Callable[[], object]) -> float:
    """Return the median of up to five calls, or fewer once two seconds have passed."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def planning_seconds(shape: Shape, samples_a_cell: int, limits: Limits) -> float:
    clients, clusters = shape
    labels = np.arange(samples_a_cell * clients * clusters) % clusters
    shards = tfs.partition.dirichlet(labels, clients, alpha=0.1)
    return seconds(partial(tfs.plan_exchange, shards, labels, **limits(clients, len(labels))))


def growth(study: str, only: str) -> Iterator[list[str]]:
    steps, rows = STUDIES[study]
    yield ["Limits", *("{:,} x {:,} to {:,} x {:,}".format(*a, *b) for a, b in steps)]
    yield ["---"] * (1 + len(steps))
    planning_seconds((10, 10), 30, latency)  # Imports SciPy.
    for name, problem in rows.items():
        if only in name:
            shapes = dict.fromkeys(shape for step in steps for shape in step)
            took = {shape: planning_seconds(shape, *problem) for shape in shapes}
            pairs = [(took[small], took[large]) for small, large in steps]
            yield [name, *(f"{a:.2f} to {b:.2f} s, {b / a:.1f}x" for a, b in pairs)]


def choosing(root: Path) -> Iterator[list[str]]:
    """The target is that choosing takes no longer than the two rounds."""
    import torch

    from benchmarks import accuracy

    torch.set_num_threads(1)
    train = accuracy.load(root, train=True)
    shards = tfs.partition.sorted_shards(train.labels, accuracy.NUM_CLIENTS)
    exchange = tfs.plan_exchange(shards, train.labels, max_moves=len(train.labels) // 20)
    chosen = seconds(partial(exchange.apply, seed=0, features=train.images))
    trained = seconds(partial(accuracy.fedavg, train, exchange.apply(), accuracy.MAX_REPEATS, 0, 2))
    yield ["Choosing 5%", "Two rounds of training"]
    yield ["---", "---"]
    yield [f"{chosen:.2f} s", f"{trained:.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--study", choices=[*STUDIES, "features"], default="budget")
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--root", type=Path, help="torchvision's Fashion-MNIST root, for features")
    arguments = parser.parse_args()
    if arguments.study != "features":
        lines = growth(arguments.study, arguments.only)
    elif arguments.root is None:
        parser.error("--study features needs --root")
    else:
        lines = choosing(arguments.root)
    for line in lines:
        print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
