"""A job on augmented image files, with dropout: unbroken, and stopped and resumed."""

import contextlib
import hashlib

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from framework_job import FOLDER, Stop, mixed_up
from lightning_cases import trainer_for
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers_cases import arguments_for

import torchfedshard as tfs
from torchfedshard.integrations.accelerate import prepare
from torchfedshard.integrations.lightning import ShardCallback
from torchfedshard.integrations.transformers import ShardTrainer

BATCH, EPOCHS, STOPS = 4, 3, [4, 5]  # An epoch has three steps.
CROP = transforms.Compose([transforms.RandomCrop(6, 1), transforms.ToTensor()])


def digest(tensor):
    return hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()[:12]


class Net(nn.Module):
    def __init__(self, stop_at):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(108, 2))
        self.stop_at, self.batches = stop_at, []

    def forward(self, inputs, labels):
        if len(self.batches) == self.stop_at:
            raise Stop
        self.batches.append(digest(inputs))
        return {"loss": nn.functional.cross_entropy(self.layers(inputs), labels)}


def images():
    return ImageFolder(FOLDER / "images", CROP)


def loader_with(workers):
    return tfs.ShardLoader(images(), BATCH, collate_fn=mixed_up, **workers)


def plain(model, checkpoint, workers):
    loader, optimizer = loader_with(workers), torch.optim.SGD(model.parameters(), 0.1)
    path = checkpoint.with_suffix(f".{dist.get_rank()}")
    if path.exists():
        weights, position, generator = torch.load(path)
        model.load_state_dict(weights), loader.load_state_dict(position)
        torch.set_rng_state(generator)
    parallel = nn.parallel.DistributedDataParallel(model)
    for _ in range(loader.sampler.epoch, EPOCHS):
        for batch in loader:
            parallel(**batch)["loss"].backward()
            optimizer.step(), optimizer.zero_grad()
            torch.save([model.state_dict(), loader.state_dict(), torch.get_rng_state()], path)


def accelerate(model, checkpoint, workers):
    accelerator = Accelerator()
    loader = prepare(accelerator, loader_with(workers))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
    for _ in range(loader.sampler.epoch, EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step(), optimizer.zero_grad()
            accelerator.save_state(checkpoint)


def transformers(model, checkpoint, workers):
    options = {f"dataloader_{name}": value for name, value in workers.items()}
    resume = any(checkpoint.glob("checkpoint-*"))
    options |= {"per_device_train_batch_size": BATCH, "save_strategy": "steps", "save_steps": 1}
    arguments = arguments_for(checkpoint, num_train_epochs=EPOCHS, **options)
    trainer = ShardTrainer(model, arguments, train_dataset=images(), data_collator=mixed_up)
    trainer.train(resume_from_checkpoint=resume)


def lightning(model, checkpoint, workers):
    class Module(L.LightningModule):
        def train_dataloader(self):
            return loader_with(workers)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(checkpoint)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    trainer = trainer_for(ShardCallback(), max_epochs=EPOCHS)
    trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None)


def job(train, name, stops, workers):
    """Return the batches of all runs, and the last one's weights."""
    batches = []
    for stop, own_workers in zip([*stops, None], workers, strict=True):
        torch.manual_seed(0)
        model = Net(None if stop is None else stop - len(batches))
        with contextlib.suppress(Stop):
            train(model, FOLDER / name, own_workers)
        dist.barrier()
        batches += model.batches
    return {"batches": batches, "weights": digest(model.layers[2].weight)}


def first_launch():
    if dist.get_rank() == 0:
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (22, 8, 8, 3))):
            (folder := FOLDER / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    dist.barrier()
    persistent = {"num_workers": 1, "persistent_workers": True}
    for train in (plain, accelerate, transformers, lightning):
        name, last = f"augmented {train.__name__}", {}
        if train is plain:
            last = persistent | {"multiprocessing_context": "spawn"}
        unbroken = job(train, f"{name} unbroken", [], [{}])
        yield name, [unbroken, job(train, name, STOPS, [{"num_workers": 2}, persistent, last])]


def second_launch():
    return ()
