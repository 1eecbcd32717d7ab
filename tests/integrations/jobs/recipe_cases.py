"""Runs the recipes of the manual as they are printed."""

import re
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from framework_job import (
    BATCH,
    EPOCHS,
    SETUP,
    SIZE,
    SOURCES,
    STOPS,
    TEST_SET,
    TRAIN_SET,
    audit,
    by_name,
    run,
    run_with_stops,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import TrainingArguments

import torchfedshard as tfs

PAGE = Path(__file__).resolve().parents[3] / "docs/frameworks.md"


def run_recipe(heading, model, checkpoint, **variables):
    """Run the page's first block and those under ``heading``, and return their variables."""
    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "train_set": TRAIN_SET,
        "test_set": TEST_SET,
        "batch_size": BATCH,
        "num_devices": dist.get_world_size(),
        "epochs": EPOCHS,
        "save_every": 1,
        "checkpoint": checkpoint,
        "__name__": "recipe",
    } | variables
    introduction, *sections = PAGE.read_text().split("\n## ")
    (section,) = (text for text in sections if text.startswith(heading + "\n"))
    for block in re.findall(r"```python\n(.*?)```", introduction + section, flags=re.DOTALL):
        exec(compile(block, f"<{heading}>", "exec"), names)
    return names


# Each of these trains to the end, from the checkpoint if there is one, and returns the accuracy.


def fabric(*arguments, **variables):
    return run_recipe("Lightning Fabric", *arguments, **variables)["accuracy"]


def accelerate(*arguments, **variables):
    return run_recipe("Accelerate", *arguments, **variables)["accuracy"]


def lightning(model, checkpoint, saving=None, options=None, estimates=False, **variables):
    names = run_recipe("Lightning Trainer", model, checkpoint, **variables)

    class Classifier(names["Classifier"]):
        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    saving = saving or {"every_n_train_steps": 1}
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=dist.get_world_size(),
        callbacks=ModelCheckpoint(checkpoint, "last", enable_version_counter=False, **saving),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        max_epochs=names["epochs"],
        **options or {},
    )
    last = checkpoint / "last.ckpt"
    trainer.fit(Classifier(model), ckpt_path=last if last.exists() else None)
    return trainer.callback_metrics["accuracy"].item()


def transformers(model, checkpoint, *, train_set=None, **variables):
    def score(result):
        return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}

    resume = checkpoint.exists()
    dist.barrier()  # The Trainer makes the folder.
    args = TrainingArguments(
        checkpoint,
        num_train_epochs=variables.get("epochs", EPOCHS),
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=2,
        dataloader_num_workers=variables["num_workers"],
        save_steps=1,
        seed=0,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    variables |= {"args": args, "train_set": train_set or by_name(TRAIN_SET)}
    names = run_recipe("transformers Trainer", model, checkpoint, **variables)
    trainer = names["trainer"]
    trainer.compute_metrics = score
    trainer.train(resume_from_checkpoint=resume)
    return trainer.evaluate(by_name(TEST_SET))["eval_accuracy"]


TRAINS = {train.__name__: train for train in (lightning, fabric, accelerate, transformers)}
LIGHTNING_VARIANTS = {
    "saving_after_epochs": partial(lightning, saving={"save_on_train_epoch_end": True}),
    "saving_after_validation": partial(
        lightning, saving={"save_on_train_epoch_end": False}, options={"val_check_interval": 1}
    ),
    # Which changes how Lightning restarts.
    "counting_steps": partial(lightning, options={"max_steps": 1000}),
    "estimating_steps": partial(lightning, estimates=True),
}


def case(framework, source, num_workers, **variables):
    variables |= {"partition": SOURCES[source], "num_workers": num_workers}
    train = partial((TRAINS | LIGHTNING_VARIANTS)[framework], **variables)
    return f"{framework} {source} {num_workers}", train


def audited_epoch(framework):
    dataset = tfs.AuditedDataset(by_name(TRAIN_SET) if framework == "transformers" else TRAIN_SET)
    _, train = case(framework, "partition", 1, train_set=dataset, epochs=1)
    run(train, f"audited {framework}")
    own = tfs.DistributedShardSampler(SIZE, partition=SOURCES["partition"])
    return f"audited {framework}", audit(dataset, list(own))


def first_launch():
    for arguments in SETUP["recipes"]:
        yield run_with_stops(*case(*arguments), STOPS.values())
    for variant, stops in SETUP["lightning variants"].items():
        yield run_with_stops(*case(variant, "shared", 0), stops)
    yield from map(audited_epoch, TRAINS)


def second_launch():
    for framework, stop in SETUP["resized"]:
        name, train = case(framework, "shared", 1)
        yield f"{name} at {STOPS[stop]}", run(train, f"{name} at {STOPS[stop]}")
    name, train = case("transformers", "shared", 0, epochs=1)
    yield name, run(train, f"{name} afresh")
