"""Measures what reshuffling is worth to FedAvg on Fashion-MNIST.

    python -m benchmarks.accuracy --root DIR [--study NAME] [--results FILE] [--plot FILE]

The ``tuning`` study, which chose the default of ``max_repeats``, scores on a held-out sixth of the
training set alone. The others score on the test set.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import FashionMNIST

import torchfedshard as tfs
from torchfedshard._core.extras import import_extra

NUM_CLIENTS = 10
WIDTHS = (784, 200, 200, 10)
LEARNING_RATE = 0.05
BATCH_SIZE = 50
HELD_OUT = 1 / 6
MAX_REPEATS = 50
"""The tuning study's choice, and the sampler's default."""
PLANNED_BALANCED: dict[str, Any] = {"planned": True, "max_repeats": MAX_REPEATS}

Layers = list[tuple[Tensor, Tensor]]
"""Each layer's weight, as inputs x outputs, and its bias."""


class Data(NamedTuple):
    images: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Setting:
    share: float
    """How much of the training data may move."""
    planned: bool = False
    max_repeats: int | None = 1
    """1 reads each sample once; anything else balances the classes."""
    scheme: str = "shards"
    held_out: bool = False
    features: bool = False
    """Whether the pixels choose the samples that move."""


class Study(NamedTuple):
    title: str
    seeds: range
    rows: dict[str, dict[str, Setting]]
    """The settings by row, and then by column."""


def by_share(*shares: float, **options: Any) -> dict[str, Setting]:
    return {f"{100 * share:g}%": Setting(share, **options) for share in shares}


def by_max_repeats(share: float, **options: Any) -> dict[str, Setting]:
    return {
        f"`{cap}`": Setting(share, max_repeats=cap, held_out=True, **options)
        for cap in (1, 10, 30, 50, 100, None)
    }


def by_choice(seeds: int, *shares: float, **options: Any) -> Study:
    rows = {
        name: by_share(*shares, features=features, **PLANNED_BALANCED, **options)
        for name, features in (("Random members", False), ("`features`", True))
    }
    return Study("Samples that may move", range(seeds), rows)


STUDIES = {
    "test": Study(
        "Samples that may move",
        range(3),
        {
            "At random": by_share(0, 0.01, 0.05, 0.2, 1),
            "Planned": by_share(0.01, 0.05, planned=True),
            "At random, `balance`": by_share(0.01, 0.05, max_repeats=MAX_REPEATS),
            "Planned, `balance`": by_share(0.01, 0.05, planned=True, max_repeats=MAX_REPEATS),
        },
    ),
    "dirichlet": Study(
        "Samples that may move",
        range(3),
        {
            "No `balance`": by_share(0, scheme="dirichlet"),
            "`balance`": by_share(0, scheme="dirichlet", max_repeats=MAX_REPEATS)
            | by_share(0.01, scheme="dirichlet", planned=True, max_repeats=MAX_REPEATS),
        },
    ),
    "features": by_choice(5, 0.002, 0.01, 0.05),
    "features-dirichlet": by_choice(3, 0.01, scheme="dirichlet"),
    "tuning": Study(
        "`max_repeats`",
        range(2),
        {
            "Shards, 0.2% planned": by_max_repeats(0.002, planned=True),
            "Shards, 1% planned": by_max_repeats(0.01, planned=True),
            "Dirichlet, no exchange": by_max_repeats(0, scheme="dirichlet"),
        },
    ),
}

Scores = dict[str, dict[str, list[float]]]
"""Each seed's accuracy, by row and then by column."""


def load(root: Path, *, train: bool) -> Data:
    dataset = FashionMNIST(root, train=train)
    return Data(dataset.data.flatten(1) / 255, dataset.targets)


def random_exchange(shards: tfs.Partition, labels: Tensor, size: int, seed: int) -> tfs.Exchange:
    """Permute the owners of ``size`` random samples. Some draw their own client again."""
    generator = np.random.default_rng(seed)
    owners = np.repeat(np.arange(len(shards)), shards.sizes)
    classes = labels.numpy()[np.concatenate(shards)]
    chosen = generator.permutation(len(owners))[:size]
    senders, receivers = owners[chosen], generator.permutation(owners[chosen])
    moves = np.column_stack([senders, receivers, classes[chosen], senders != receivers])
    return tfs.Exchange.from_moves(shards, labels, moves)


def first_layers(seed: int, widths: tuple[int, ...] = WIDTHS) -> Layers:
    torch.manual_seed(seed)
    linears = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
    return [(layer.weight.detach().T.contiguous(), layer.bias.detach()) for layer in linears]


def activations(layers: Layers, images: Tensor) -> list[Tensor]:
    """Return each layer's input, then the logits."""
    values = [images]
    for depth, (weight, bias) in enumerate(layers, 1):
        output = torch.addmm(bias, values[-1], weight)
        values.append(output.relu_() if depth < len(layers) else output)
    return values


def sgd_step(layers: Layers, images: Tensor, labels: Tensor) -> None:
    """Descend the mean cross-entropy. Written out, no gradient of a weight is ever stored."""
    *inputs, logits = activations(layers, images)
    error = logits.softmax(1) - torch.nn.functional.one_hot(labels, WIDTHS[-1])
    step = -LEARNING_RATE / len(labels)
    for (weight, bias), given in zip(reversed(layers), reversed(inputs), strict=True):
        earlier = error if given is images else (error @ weight.T).mul_(given.sign())
        weight.addmm_(given.T, error, alpha=step)
        bias.add_(error.sum(0), alpha=step)
        error = earlier


def fedavg(
    train: Data, shards: tfs.Partition, max_repeats: int | None, seed: int, rounds: int
) -> Layers:
    models = fedavg_rounds(first_layers(seed), train, shards, max_repeats, seed)
    return next(islice(models, rounds - 1, None))


@torch.inference_mode()
def fedavg_rounds(
    model: Layers, train: Data, shards: tfs.Partition, max_repeats: int | None, seed: int
) -> Iterator[Layers]:
    """Yield the model after each round, without end."""
    options = {} if max_repeats == 1 else {"balance": train.labels, "max_repeats": max_repeats}
    samplers = [
        tfs.DistributedShardSampler(
            train.images, len(shards), client, seed=seed, partition=shards, tail="uneven", **options
        )
        for client in range(len(shards))
    ]
    for epoch in count():
        mean = [(torch.zeros_like(weight), torch.zeros_like(bias)) for weight, bias in model]
        for sampler, share in zip(samplers, shards.sizes / shards.sizes.sum(), strict=True):
            local = [(weight.clone(), bias.clone()) for weight, bias in model]
            sampler.set_epoch(epoch)
            for batch in torch.tensor(list(sampler)).split(BATCH_SIZE):
                sgd_step(local, train.images.index_select(0, batch), train.labels[batch])
            for totals, parts in zip(mean, local, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    total.add_(part, alpha=share)
        model = mean
        yield model


def percent_right(model: Layers, scored: Data) -> float:
    right = activations(model, scored.images)[-1].argmax(1) == scored.labels
    return 100 * int(right.sum()) / len(right)


class Lab:
    """Runs settings, and keeps each result in a file so that none is trained twice."""

    def __init__(self, root: Path, results: Path | None, rounds: int = 20) -> None:
        self.root, self.results, self.rounds = root, results, rounds
        self.train = load(root, train=True)

    def scores(self, study: Study) -> Scores:
        scores: Scores = {row: {} for row in study.rows}
        for row, settings in study.rows.items():
            for column, setting in settings.items():
                scores[row][column] = [self.accuracy(setting, seed) for seed in study.seeds]
                print(f"{row}, {column}: {scores[row][column]}", file=sys.stderr)
        return scores

    def accuracy(self, setting: Setting, seed: int) -> float:
        """Return the percentage of right answers after the last round."""
        labels = self.train.labels
        if setting.scheme == "shards":
            shards = tfs.partition.sorted_shards(labels, NUM_CLIENTS, seed=seed)
        else:
            shards = tfs.partition.dirichlet(labels, NUM_CLIENTS, alpha=0.1, seed=seed)
        if setting.held_out:
            shards, held_out = shards.split(HELD_OUT, labels=labels, seed=seed)
        budget = round(setting.share * shards.sizes.sum())
        if setting.planned:
            exchange = tfs.plan_exchange(shards, labels, max_moves=budget)
        else:
            exchange = random_exchange(shards, labels, budget, seed)
        shards = exchange.apply(seed=seed, features=self.train.images if setting.features else None)

        # With the fingerprint, a result is not reused once the planner gives another plan.
        run = asdict(setting) | {"seed": seed, "rounds": self.rounds, "shards": shards.fingerprint}
        for record in self._records():
            if record["run"] == run:
                return record["accuracy"]
        model = fedavg(self.train, shards, setting.max_repeats, seed, self.rounds)
        if setting.held_out:
            scored = Data(*(column[np.concatenate(held_out)] for column in self.train))
        else:
            scored = load(self.root, train=False)
        accuracy = percent_right(model, scored)
        if self.results is not None:
            with self.results.open("a") as file:
                record = {"run": run, "moved": exchange.num_moved, "accuracy": accuracy}
                print(json.dumps(record), file=file)
        return accuracy

    def _records(self) -> Iterator[dict[str, Any]]:
        if self.results is not None and self.results.exists():
            yield from map(json.loads, self.results.read_text().splitlines())


def columns_of(scores: Scores) -> list[str]:
    return list(dict.fromkeys(column for row in scores.values() for column in row))


def table(title: str, scores: Scores) -> str:
    """Return a Markdown table of the mean and the standard deviation over the seeds."""
    columns = columns_of(scores)
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    for name, row in scores.items():
        cells = {
            column: f"{statistics.mean(runs):.1f} ± {statistics.stdev(runs):.1f}"
            for column, runs in row.items()
        }
        lines.append([name, *(cells.get(column, "") for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(title: str, scores: Scores, path: Path) -> None:
    figures = import_extra("matplotlib.figure", extra="plot", purpose="--plot")
    figure = figures.Figure(figsize=(7, 4), layout="constrained")
    axes, columns = figure.subplots(), columns_of(scores)
    for (name, row), marker in zip(scores.items(), "osD^", strict=False):
        places, runs = [columns.index(column) for column in row], np.array(list(row.values()))
        style = {"marker": marker, "capsize": 3, "label": name.replace("`", "")}
        axes.errorbar(places, runs.mean(axis=1), runs.std(axis=1, ddof=1), **style)
    axes.set_xticks(range(len(columns)), [column.strip("`") for column in columns])
    axes.set(xlabel=title.strip("`"), ylabel="Accuracy, % (mean and standard deviation)")
    axes.set_title(f"FedAvg on Fashion-MNIST, {NUM_CLIENTS} clients")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", reverse=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", type=Path, required=True, help="torchvision's Fashion-MNIST root")
    parser.add_argument("--study", choices=STUDIES, default="test")
    parser.add_argument("--results", type=Path, help="keep finished runs here, and reuse them")
    parser.add_argument("--plot", type=Path, help="also draw the table into this image")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Sums, and so results, would vary with the number of threads.
    try:
        lab = Lab(arguments.root, arguments.results)
    except RuntimeError:
        parser.error(
            f"--root {arguments.root} has no FashionMNIST/raw; fetch it with "
            "torchvision.datasets.FashionMNIST(root, download=True)"
        )
    study = STUDIES[arguments.study]
    scores = lab.scores(study)
    print(table(study.title, scores))
    if arguments.plot:
        plot(study.title, scores, arguments.plot)


if __name__ == "__main__":
    main()
