"""Runs the recipes of docs/frameworks.md as printed, and reports what each rank's model saw.

Usage: recipes.py PAGE FOLDER. The first launch in FOLDER trains, stops and resumes. A second, on
another number of ranks, goes on from the checkpoints that the first left.
"""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy
from torch.utils.data import StackDataset, TensorDataset
from transformers import TrainingArguments

import torchfedshard as tfs

PAGE, FOLDER = Path(sys.argv[1]), Path(sys.argv[2])
SETUP = json.loads((FOLDER / "setup.json").read_text())
SIZE, BATCH, EPOCHS, STOPS = (SETUP[name] for name in ("size", "batch", "epochs", "stops"))
SOURCES = {"shared": None, "partition": tfs.Partition.from_indices(SETUP["clients"])}

# A sample's one feature is its index. Model gets only the first test sample right, which is also
# the one that placeholders load and that other samplers repeat.
TRAIN_SET = TensorDataset(torch.arange(SIZE)[:, None].float(), torch.zeros(SIZE, dtype=torch.long))
TEST_SET = TensorDataset(torch.arange(5)[:, None].float(), torch.tensor([0, 1, 1, 1, 1]))


class Stop(Exception):
    """Ends a run on all ranks before the same step, as a crash would."""


class Model(torch.nn.Module):
    """Predicts class 0 whatever it learns, and notes the batches that it is trained on."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor([1.0, 0.0]))
        self.stop_at, self.batches = stop_at, []

    def forward(self, inputs, labels=None):
        if torch.is_grad_enabled():
            if len(self.batches) == self.stop_at:
                raise Stop
            self.batches.append(inputs[:, 0].long().tolist())
        logits = self.bias.expand(len(inputs), 2)
        if labels is None:
            return logits
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def run_recipe(heading, model, partition, num_workers, checkpoint):
    """Run the page's imports and the blocks under ``heading``, and return their variables."""
    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "train_set": TRAIN_SET,
        "test_set": TEST_SET,
        "partition": partition,
        "batch_size": BATCH,
        "num_workers": num_workers,
        "num_devices": dist.get_world_size(),
        "epochs": EPOCHS,
        "save_every": 1,
        "checkpoint": checkpoint,
        "__name__": "recipe",
    }
    introduction, *sections = PAGE.read_text().split("\n## ")
    (section,) = (text for text in sections if text.startswith(heading + "\n"))
    for block in re.findall(r"```python\n(.*?)```", introduction + section, flags=re.DOTALL):
        exec(compile(block, f"<{heading}>", "exec"), names)
    return names


# Each of these trains to the end, from the checkpoint if there is one, and returns the accuracy.


def fabric(*arguments):
    return run_recipe("Lightning Fabric", *arguments)["accuracy"]


def accelerate(*arguments):
    return run_recipe("Accelerate", *arguments)["accuracy"]


def lightning(model, partition, num_workers, checkpoint, saving=None, **options):
    names = run_recipe("Lightning Trainer", model, partition, num_workers, checkpoint)
    saving = saving or {"every_n_train_steps": 1}
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=dist.get_world_size(),
        callbacks=ModelCheckpoint(checkpoint, "last", enable_version_counter=False, **saving),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": EPOCHS} | options,
    )
    last = checkpoint / "last.ckpt"
    trainer.fit(names["Classifier"](model), ckpt_path=last if last.exists() else None)
    return trainer.callback_metrics["accuracy"].item()


def transformers(model, partition, num_workers, checkpoint):
    def by_name(dataset):
        return StackDataset(**dict(zip(["inputs", "labels"], dataset.tensors, strict=True)))

    def score(result):
        return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}

    names = run_recipe("transformers Trainer", model, partition, num_workers, checkpoint)
    resume = checkpoint.exists()
    dist.barrier()  # The Trainer makes the folder.
    arguments = TrainingArguments(
        checkpoint,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=2,
        dataloader_num_workers=num_workers,
        save_steps=1,
        seed=0,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    trainer = names["ShardTrainer"](
        model, arguments, train_dataset=by_name(TRAIN_SET), compute_metrics=score
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer.evaluate(by_name(TEST_SET))["eval_accuracy"]


def lightning_saving_after_epochs(*arguments):
    return lightning(*arguments, saving={"save_on_train_epoch_end": True})


def lightning_saving_after_validation(*arguments):
    return lightning(*arguments, saving={"save_on_train_epoch_end": False}, val_check_interval=1)


def lightning_counting_steps(*arguments):
    return lightning(*arguments, max_steps=1000)  # Which changes how Lightning restarts.


def run(train, partition, num_workers, checkpoint, stop_at=None):
    model, accuracy = Model(stop_at), None
    with contextlib.suppress(Stop):
        accuracy = train(model, partition, num_workers, checkpoint)
    dist.barrier()
    return {"batches": model.batches, "accuracy": accuracy}


def run_with_stops(train, source, num_workers, stops):
    """Train to the end in several runs, which stop after these numbers of steps in all."""
    name = f"{train.__name__} {source} {num_workers}"
    runs, done = [], 0
    for stop in stops:
        runs.append(run(train, SOURCES[source], num_workers, FOLDER / name, stop - done))
        done = stop
        if dist.get_rank() == 0:
            copy = shutil.copytree if (FOLDER / name).is_dir() else shutil.copy
            copy(FOLDER / name, FOLDER / f"{name} at {stop}")
        dist.barrier()
    return name, [*runs, run(train, SOURCES[source], num_workers, FOLDER / name)]


def first_launch():
    for train in (lightning, fabric, accelerate, transformers):
        for source in SOURCES:
            for num_workers in (0, 1):
                yield run_with_stops(train, source, num_workers, STOPS.values())
    yield run_with_stops(lightning_saving_after_validation, "shared", 1, STOPS.values())
    for train in (lightning_saving_after_epochs, lightning_counting_steps):
        yield run_with_stops(train, "shared", 1, [STOPS["edge"]])


def second_launch():
    trains = {
        train.__name__: train for train in (lightning_saving_after_epochs, fabric, accelerate)
    }
    for framework, source, stop in SETUP["resized"]:
        name = f"{framework} {source} 1 at {STOPS[stop]}"
        yield name, run(trains[framework], SOURCES[source], 1, FOLDER / name)
    yield "transformers", run(transformers, None, 0, FOLDER / "transformers afresh")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    launch = first_launch if dist.get_world_size() == 2 else second_launch
    report = FOLDER / f"rank {os.environ['RANK']} of {dist.get_world_size()}.json"
    report.write_text(json.dumps(dict(launch())))
    dist.destroy_process_group()
