"""ShardTrainer beyond its recipe, and the Trainers that users would write without it."""

import json
import shutil
import warnings
from functools import partial
from unittest.mock import patch

import datasets
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from framework_job import (
    BATCH,
    FOLDER,
    SETUP,
    SIZE,
    SOURCES,
    TRAIN_SET,
    Model,
    audit,
    by_name,
    error_of,
    numbered,
    run,
    run_with_stops,
    stored,
)
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import torchfedshard as tfs
from torchfedshard.integrations.transformers import ShardTrainer

SAMPLES = by_name(TRAIN_SET)


def arguments_for(folder, kind=TrainingArguments, **options):
    defaults = {
        "num_train_epochs": SETUP["short epochs"],
        "per_device_train_batch_size": BATCH,
        "save_strategy": "no",
        "seed": 0,
    }
    fixed = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True}
    return kind(folder, **defaults | fixed | options)


def train(model, checkpoint, kind=ShardTrainer, dataset=SAMPLES, sampler=None, **options):
    resume = any(checkpoint.glob("checkpoint-*"))
    extra = {} if sampler is None else {"sampler_options": sampler}
    trainer = kind(model, arguments_for(checkpoint, **options), train_dataset=dataset, **extra)
    trainer.train(resume_from_checkpoint=resume)


def refusal(checkpoint="unused", **options):
    return error_of(train, Model(), FOLDER / checkpoint, **options)


ACCUMULATING = {
    "dataset": datasets.Dataset.from_list([{**sample, "note": "unused"} for sample in SAMPLES]),
    "gradient_accumulation_steps": 3,
    "restore_callback_states_from_checkpoint": True,
    "save_strategy": "steps",
    "save_steps": 1,
    "seed": 5,
    "data_seed": 0,
}


class WithSampler(Trainer):
    def _get_train_sampler(self, dataset):
        return tfs.DistributedShardSampler(dataset)


class WithBoth(WithSampler, ShardTrainer):
    pass


def with_loader(make, batch_size):
    class WithLoader(Trainer):
        def get_train_dataloader(self):
            return make(SAMPLES, batch_size, sampler=tfs.DistributedShardSampler(SAMPLES))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run(partial(train, kind=WithLoader), "unused")
    return found | {"warnings": [str(warning.message) for warning in caught]}


def under_ulysses():
    trainer = ShardTrainer(Model(), arguments_for(FOLDER / "unused"), train_dataset=SAMPLES)
    with patch.object(Accelerator, "parallelism_config", ParallelismConfig(sp_size=2)):
        return error_of(trainer.get_train_dataloader)


def refusals():
    growing = [tfs.Partition.from_indices(clients) for clients in SETUP["growing"]]
    saved = "transformers accumulating at 3"
    return {
        "naive": refusal(kind=WithSampler),
        "naive with workers": refusal(kind=WithSampler, dataloader_num_workers=1),
        "both": refusal(kind=WithBoth),
        "options": refusal(sampler=[1]),
        "uneven": refusal(sampler={"tail": "uneven"}),
        "growing": refusal(sampler={"partition": growing.__getitem__}),
        "strategy": refusal(train_sampling_strategy="group_by_length"),
        "split": refusal(accelerator_config={"split_batches": True}),
        "ulysses": under_ulysses(),
        "seed": refusal(saved, **ACCUMULATING | {"data_seed": 1}),
        "batch": refusal(saved, **ACCUMULATING, per_device_train_batch_size=2),
    }


class TokenModel(Model):
    """Takes the mean over tokens, as language models do, and so is told their number."""

    def forward(self, inputs, labels, **kwargs):
        logits = self.bias + torch.cat([inputs, 0 * inputs], dim=1)
        loss = cross_entropy(logits, labels, reduction="sum") / kwargs["num_items_in_batch"]
        return {"loss": loss}


class Mixed(ShardTrainer, Seq2SeqTrainer):
    pass


def losses():
    options, found = {"per_device_eval_batch_size": 4}, {}
    arguments = arguments_for(FOLDER / "unused", Seq2SeqTrainingArguments, **options)
    trainer = ShardTrainer(Model(), arguments)
    for size in (1, 5, 8, 10):
        found[size] = trainer.evaluate(by_name(numbered(size)))["eval_loss"]
    tokens = [{"inputs": torch.tensor([x]), "labels": y} for x, y in SETUP["tokens"]]
    return found | {"tokens": Mixed(TokenModel(), arguments).evaluate(tokens)["eval_loss"]}


def silos():
    own = {name: column[dist.get_rank() :: 2] for name, column in SAMPLES[:].items()}
    dataset = tfs.AuditedDataset(tfs.exchange_samples(tfs.ArrayDataset(own), own["labels"]))
    run(partial(train, dataset=dataset, num_train_epochs=1), "unused")
    trainer = ShardTrainer(Model(), arguments_for(FOLDER / "unused"))
    return {"audit": audit(dataset), "evaluation": error_of(trainer.evaluate, dataset)}


def from_stored(version):
    folder = FOLDER / f"transformers version {version}"
    if dist.get_rank() == 0:
        shutil.copytree(FOLDER / "transformers accumulating/checkpoint-1", folder / "checkpoint-1")
        state = json.loads((path := folder / "checkpoint-1/trainer_state.json").read_text())
        state["stateful_callbacks"]["ShardResumeCheck"] = stored(version)["transformers settings"]
        path.write_text(json.dumps(state))
    dist.barrier()
    other = refusal(folder, **ACCUMULATING | {"data_seed": 1})
    return run(partial(train, **ACCUMULATING | {"save_strategy": "no"}), folder) | {"other": other}


RESIZABLE = {
    name: {"sampler": {"partition": source}, "save_strategy": "steps", "save_steps": 5}
    for name, source in SOURCES.items()
}


class InPairs(ShardTrainer):
    def get_tp_size(self):
        return dist.get_world_size()


class Graph:
    """Like a batch of PyG, it is no container, and moves its own tensors."""

    def __init__(self, samples):
        self.x = torch.stack([sample["inputs"] for sample in samples])

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device, non_blocking=non_blocking)
        return self


def devices_of_graphs():
    arguments = arguments_for(FOLDER / "unused")
    trainer = ShardTrainer(Model(), arguments, lambda s: {"graph": Graph(s)}, SAMPLES)
    loader = trainer.get_train_dataloader()
    with patch.object(Accelerator, "device", torch.device("meta")):
        return [batch["graph"].x.device.type for batch in loader]


def first_launch():
    yield "transformers graphs", devices_of_graphs()
    yield run_with_stops("transformers accumulating", partial(train, **ACCUMULATING), [3, 4, 7])
    saved = FOLDER / "transformers accumulating" / "checkpoint-1" / "trainer_state.json"
    state = json.loads(saved.read_text())
    yield "transformers settings", state["stateful_callbacks"]["ShardResumeCheck"]
    yield "transformers stored", [from_stored(version) for version in SETUP["stored"]]
    for source, options in RESIZABLE.items():
        yield f"transformers resizable {source}", run(partial(train, **options), source, stop_at=5)
    yield "transformers silos", silos()
    options = {"weights": [0, 1] * (SIZE // 2), "epoch_size": SIZE // 2 + 1}
    yield "transformers weights", run(partial(train, sampler=options, num_train_epochs=1), "unused")
    yield "transformers one replica", run(partial(train, kind=InPairs, max_steps=7), "unused")
    yield "transformers ShardLoader", with_loader(tfs.ShardLoader, BATCH)
    for batch_size in (BATCH, 7):
        yield f"transformers DataLoader {batch_size}", with_loader(DataLoader, batch_size)
    yield "transformers make_loader", with_loader(tfs.make_loader, BATCH)
    yield "transformers refusals", refusals()
    yield "transformers losses", losses()


def second_launch():
    saved = "transformers accumulating at 3"
    for source, options in RESIZABLE.items():
        resume = partial(train, **options, per_device_train_batch_size=2 * BATCH // 3)
        yield f"transformers resizable {source}", run(resume, source)
    yield "transformers resized", refusal(saved, **ACCUMULATING)
    yield "transformers anyway", refusal(saved, **ACCUMULATING, ignore_data_skip=True)
    yield "transformers losses", losses()
