"""Measures how much sooner FedAvg reaches an accuracy once slow devices hand samples on.

    python -m benchmarks.devices --root DIR [--plot FILE]

Time is simulated: the exchange's latency, and then for each round that of its slowest device.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import torchfedshard as tfs
from benchmarks.accuracy import Data, fedavg_rounds, first_layers, load, percent_right
from torchfedshard._core.extras import import_extra

USERS = np.arange(80) // 4
"""The user of each device. Samples move only within a user."""
COMPUTE_SECONDS = (0.005, 0.040)
TRANSFER_SECONDS = 0.001
"""To send an image, and again to receive it: about 6 Mbit/s."""
WIDTHS = (784, 64, 10)
SEEDS = range(3)
ROUNDS, LAST_ROUNDS = 50, 5
"""The accuracy to reach is the mean of the last rounds without an exchange."""
TARGET_SPEEDUP = 4.0

BASELINE = "No exchange"
EXCHANGES = {
    "Same sizes, 5%": (False, 0.05),
    "Same sizes, no limit": (False, None),
    "`compute`, 5%": (True, 0.05),
    "`compute`, no limit": (True, None),
}
"""Whether the planner knows the speeds, and its ``max_moves``."""


class Run(NamedTuple):
    moved: float
    """A share of all samples."""
    transfer: float
    round_time: float
    accuracies: list[float]
    goal: float

    def seconds(self, rounds: Any) -> Any:
        return self.transfer + self.round_time * rounds

    @property
    def rounds_to_goal(self) -> float:
        return next((n for n, each in enumerate(self.accuracies, 1) if each >= self.goal), np.inf)


def runs_of(seed: int, train: Data, test: Data) -> Iterator[tuple[str, Run]]:
    shards = tfs.partition.dirichlet(train.labels, len(USERS), alpha=0.1, seed=seed)
    compute = np.random.default_rng(seed).uniform(*COMPUTE_SECONDS, len(USERS))
    link = np.full(len(USERS), TRANSFER_SECONDS)

    def accuracies(partition: tfs.Partition) -> Iterator[float]:
        models = fedavg_rounds(first_layers(seed, WIDTHS), train, partition, 1, seed)
        return (percent_right(model, test) for model in models)

    curve = list(islice(accuracies(shards), ROUNDS))
    goal = statistics.mean(curve[-LAST_ROUNDS:])
    baseline = Run(0, 0, (compute * shards.sizes).max(), curve, goal)
    yield BASELINE, baseline
    for name, (knows_speeds, max_moves) in EXCHANGES.items():
        exchange = tfs.plan_exchange(
            shards,
            train.labels,
            compute=compute if knows_speeds else None,
            max_moves=max_moves,
            links=USERS,
            uplink=link,
            downlink=link,
        )
        after, moved = exchange.apply(seed=seed), exchange.num_moved / len(train.labels)
        run = Run(moved, exchange.latency, (compute * after.sizes).max(), [], goal)
        for rounds, accuracy in enumerate(accuracies(after), 1):
            run.accuracies.append(accuracy)
            is_over = run.rounds_to_goal <= rounds or run.seconds(rounds) > baseline.seconds(ROUNDS)
            if rounds >= ROUNDS and is_over:
                break
        yield name, run


def times_to_goal(runs: list[Run]) -> np.ndarray:
    return np.array([run.seconds(run.rounds_to_goal) for run in runs])


def table(results: dict[str, list[Run]]) -> str:
    """Return a Markdown table of the means over the seeds, and each seed's speed-up."""
    lines = [["Exchange", "Moved", "Transfer", "Round", "Rounds", "Time", "Sooner", "By seed"]]
    lines.append(["---"] * len(lines[0]))
    baseline = times_to_goal(results[BASELINE])
    for name, runs in results.items():
        moved, transfer, round_time = np.mean([run[:3] for run in runs], axis=0)
        times = times_to_goal(runs)
        lines.append(
            [
                name,
                f"{moved:.0%}",
                f"{transfer:.1f} s",
                f"{round_time:.1f} s",
                f"{np.mean([run.rounds_to_goal for run in runs]):.0f}",
                f"{times.mean():,.0f} s",
                f"{baseline.mean() / times.mean():.1f}x",
                ", ".join(f"{ratio:.1f}" for ratio in baseline / times),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: dict[str, list[Run]], path: Path) -> None:
    figures = import_extra("matplotlib.figure", extra="plot", purpose="--plot")
    figure = figures.Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(SEEDS), sharey=True)
    for seed, axes in zip(SEEDS, panels, strict=True):
        for name, runs in results.items():
            run = runs[seed]
            minutes = run.seconds(np.arange(1, len(run.accuracies) + 1)) / 60
            axes.plot(minutes, run.accuracies, label=name.replace("`", ""))
        axes.axhline(run.goal, color="black", linestyle=":", linewidth=1, label="Accuracy to reach")
        axes.set(title=f"Seed {seed}", xlabel="Simulated minutes", xlim=0, ylim=(55, 85))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Test accuracy, %")
    panels[-1].legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", type=Path, required=True, help="torchvision's Fashion-MNIST root")
    parser.add_argument("--plot", type=Path, help="draw accuracy against time into this image")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Sums, and so results, would vary with the number of threads.
    train, test = (load(arguments.root, train=is_train) for is_train in (True, False))
    results: dict[str, list[Run]] = {}
    for seed in SEEDS:
        for name, run in runs_of(seed, train, test):
            results.setdefault(name, []).append(run)
            print(f"Seed {seed}, {name}: {run.rounds_to_goal} rounds", file=sys.stderr)
    print(table(results))
    goals = ", ".join(f"{run.goal:.1f}%" for run in results[BASELINE])
    print(f"\nThe accuracies to reach were {goals}. The target is {TARGET_SPEEDUP:g}x sooner.")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
