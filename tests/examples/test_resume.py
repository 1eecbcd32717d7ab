"""Kills a rank of examples/resume.py, and restarts the job on as many ranks and on more.

Run as a script, this file is the job: the unchanged example, watched through hooks.
"""

import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

datasets = pytest.importorskip("sklearn.datasets")

NUM_SAMPLES, EPOCHS = 1797, 3
STEPS_PER_EPOCH = 57  # On 2 ranks.
SAVED_AT, KILLED_AT = STEPS_PER_EPOCH + 20, STEPS_PER_EPOCH + 24


def log_training(folder, kill_at):
    """Log each step's weights and the samples that gave a gradient; kill rank 1 at ``kill_at``."""
    rank = int(os.environ["RANK"])
    pixels = torch.tensor(datasets.load_digits().data / 16, dtype=torch.float32)
    steps = []

    def watch(module, inputs, output):
        if not isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return
        if rank == 1 and len(steps) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        weights = sum(parameter.sum().item() for parameter in module.parameters())

        def log(gradient):
            distances, nearest = torch.cdist(inputs[0][gradient.any(1)].cpu(), pixels).min(1)
            assert (distances > 0.1).all(), "an image has no noise"
            steps.append({"weights": weights, "samples": nearest.tolist()})
            with (folder / f"{rank}.jsonl").open("a") as file:
                print(json.dumps(steps[-1]), file=file)

        output.register_hook(log)

    torch.nn.modules.module.register_module_forward_hook(watch)


def samples_in_order(logs):
    return [index for step in zip(*logs, strict=True) for part in step for index in part["samples"]]


def test_killed_on_two_ranks_and_restarted_on_two_and_three(torchrun, repository, tmp_path):
    def launch(name, num_ranks, workers, kill_at=-1):
        folder = tmp_path / name
        folder.mkdir()
        command = [repository / "examples/resume.py", "--epochs", EPOCHS]
        command += ["--checkpoint", tmp_path / f"{name}.pt", "--workers", workers]
        result = torchrun(num_ranks, __file__, folder, kill_at, *command, check=kill_at < 0)
        texts = [(folder / f"{rank}.jsonl").read_text() for rank in range(num_ranks)]
        return result, [list(map(json.loads, text.splitlines())) for text in texts]

    killed, before = launch("killed", 2, 2, KILLED_AT)
    assert killed.returncode != 0
    assert len(before[1]) == KILLED_AT
    for name in ("two", "three"):
        shutil.copy(tmp_path / "killed.pt", tmp_path / f"{name}.pt")
    (unbroken, _), (resumed, _) = launch("unbroken", 2, 0), launch("two", 2, 1)
    assert resumed.stdout.splitlines() == unbroken.stdout.splitlines()[1:]
    finished, after = launch("three", 3, 0)

    # The restart begins with the weights of step SAVED_AT, so the later steps do not count.
    assert {log[0]["weights"] for log in after} == {before[0][SAVED_AT]["weights"]}
    trained = samples_in_order([log[:SAVED_AT] for log in before]) + samples_in_order(after)
    epochs = [trained[start : start + NUM_SAMPLES] for start in range(0, len(trained), NUM_SAMPLES)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(NUM_SAMPLES))] * EPOCHS
    assert epochs[0] != epochs[1] != epochs[2]
    assert float(finished.stdout.split()[-1]) > 0.9


if __name__ == "__main__":
    log_training(Path(sys.argv[1]), int(sys.argv[2]))
    del sys.argv[:3]
    runpy.run_path(sys.argv[0], run_name="__main__")
