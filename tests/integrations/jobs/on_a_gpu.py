"""Checks that batches arrive on the GPU. Usage: on_a_gpu.py FOLDER"""

import sys

import torch
from accelerate import Accelerator
from transformers import TrainingArguments

import torchfedshard as tfs
from torchfedshard.integrations.accelerate import prepare
from torchfedshard.integrations.transformers import ShardTrainer

DEVICE = "cuda"


class Graph:
    """Like a batch of PyG, it is no container, and moves its own tensors."""

    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        return Graph(self.x.to(device, non_blocking=non_blocking))


class GraphModel(torch.nn.Linear):
    def forward(self, graph):
        assert graph.x.device.type == DEVICE
        return {"loss": super().forward(graph.x).mean()}


def check_the_trainer(folder):
    def collate(samples):
        return {"graph": Graph(torch.stack(samples))}

    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no"}
    samples = list(torch.ones(8, 3))
    trainer = ShardTrainer(GraphModel(3, 1), TrainingArguments(folder, **options), collate, samples)
    assert trainer.train().global_step == 2


def check_accelerate():
    for placement, device in [(True, None), (False, DEVICE)]:
        accelerator = Accelerator(device_placement=placement)
        loader = prepare(accelerator, tfs.make_loader(range(8), 4, shuffle=False, device=device))
        values = torch.cat(list(loader))
        assert (values.device.type, values.tolist()) == (DEVICE, list(range(8)))


if __name__ == "__main__":
    check_the_trainer(sys.argv[1])
    check_accelerate()
