"""The recipes of docs/frameworks.md, against the real frameworks on two ranks and then three."""

import importlib.util
import json
from pathlib import Path

import pytest
from torch.utils.data import BatchSampler

import torchfedshard as tfs

# Only the jobs import them, which takes seconds.
for package in ("accelerate", "lightning", "torchdata", "transformers"):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}", allow_module_level=True)

SIZE, BATCH, EPOCHS = 42, 6, 4
STEPS = 4  # An epoch on two ranks; its last batch is short.
CLIENTS = [list(range(start, start + 7)) for start in range(0, SIZE, 7)]
SOURCES = {"shared": None, "partition": tfs.Partition.from_indices(CLIENTS)}
# None in epoch 0, where a forgotten epoch would not show, and two in one epoch.
STOPS = {"mid-epoch": STEPS + 1, "again": STEPS + 3, "edge": 2 * STEPS}
FRAMEWORKS = ["lightning", "fabric", "accelerate", "transformers"]
RESIZED = [
    ("lightning_saving_after_epochs", "shared", "edge"),
    *((framework, "shared", "mid-epoch") for framework in ("fabric", "accelerate")),
    *((framework, "partition", "edge") for framework in ("fabric", "accelerate")),
]

every_case = pytest.mark.parametrize(
    ("framework", "source", "num_workers"),
    [(name, source, workers) for name in FRAMEWORKS for source in SOURCES for workers in (0, 1)],
)


@pytest.fixture(scope="module")
def launch(torchrun, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    setup = {"size": SIZE, "batch": BATCH, "epochs": EPOCHS, "clients": CLIENTS}
    (folder / "setup.json").write_text(json.dumps(setup | {"stops": STOPS, "resized": RESIZED}))
    job = Path(__file__).parent / "jobs" / "recipes.py"
    on_cpu = {"ACCELERATE_USE_CPU": "true", "LT_ACCELERATOR": "cpu"}

    def reports(num_ranks):
        torchrun(num_ranks, job, repository / "docs/frameworks.md", folder, env=on_cpu)
        paths = (folder / f"rank {rank} of {num_ranks}.json" for rank in range(num_ranks))
        return [json.loads(path.read_text()) for path in paths]

    return reports


@pytest.fixture(scope="module")
def two_ranks(launch):
    return launch(2)


@pytest.fixture(scope="module")
def three_ranks(launch, two_ranks):
    return launch(3)


def joined(lists):
    return [item for part in lists for item in part]


def trained(runs):
    return joined(run["batches"] for run in runs)


def unbroken(source, num_ranks, rank, first_epoch=0):
    """Return the batches of a plain loop that never stops."""
    sampler = tfs.DistributedShardSampler(SIZE, num_ranks, rank, partition=SOURCES[source])
    batches = []
    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        batches += BatchSampler(sampler, BATCH, drop_last=False)
    return batches


@every_case
def test_each_epoch_has_every_sample_once_in_a_new_order(two_ranks, framework, source, num_workers):
    ranks = [trained(report[f"{framework} {source} {num_workers}"]) for report in two_ranks]
    epochs = [
        [joined(batches[epoch * STEPS :][:STEPS]) for batches in ranks] for epoch in range(EPOCHS)
    ]
    for first, second in epochs:
        assert sorted(first + second) == list(range(SIZE))
        if source == "partition":
            assert all(
                set(client) <= set(first) or set(client) <= set(second) for client in CLIENTS
            )
    assert len({tuple(first) for first, _ in epochs}) == EPOCHS


@every_case
def test_resumed_runs_equal_an_unbroken_one(two_ranks, framework, source, num_workers):
    for rank, report in enumerate(two_ranks):
        runs = report[f"{framework} {source} {num_workers}"]
        assert [len(run["batches"]) for run in runs] == [STEPS + 1, 2, 1, 2 * STEPS]
        assert trained(runs) == unbroken(source, 2, rank)


@pytest.mark.parametrize(
    "how", ["saving_after_epochs", "saving_after_validation", "counting_steps"]
)
def test_lightning_resumes_from_its_other_checkpoints(two_ranks, how):
    for rank, report in enumerate(two_ranks):
        assert trained(report[f"lightning_{how} shared 1"]) == unbroken("shared", 2, rank)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_five_samples_are_scored_once_each(two_ranks, three_ranks, framework):
    runs = [report[f"{framework} shared 1"][-1] for report in two_ranks]
    runs += [run for report in three_ranks for name, run in report.items() if framework in name]
    assert len(runs) >= 5
    assert [run["accuracy"] for run in runs] == pytest.approx([1 / 5] * len(runs))


@pytest.mark.parametrize(("framework", "source", "stop"), RESIZED)
def test_resume_on_three_ranks(two_ranks, three_ranks, framework, source, stop):
    name, done = f"{framework} {source} 1", STOPS[stop]
    epoch_one = joined(joined(trained(report[name])[STEPS:done]) for report in two_ranks)
    for rank, report in enumerate(three_ranks):
        batches, later = report[f"{name} at {done}"]["batches"], unbroken(source, 3, rank, 2)
        assert batches[-len(later) :] == later
        epoch_one += joined(batches[: -len(later)])
    assert sorted(epoch_one) == list(range(SIZE))
