"""The Accelerate adapter beyond its recipe, and the calls that would shard twice."""

import os
from functools import partial
from itertools import islice
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig, skip_first_batches
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin
from framework_job import BATCH, FOLDER, SIZE, SOURCES, audit, error_of, token_loader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import torchfedshard as tfs
from torchfedshard.integrations.accelerate import prepare

DATASET = range(SIZE)


def accelerator_with(**options):
    return Accelerator(dataloader_config=DataLoaderConfiguration(**options))


def stock_loader(**options):
    return DataLoader(DATASET, BATCH, sampler=tfs.DistributedShardSampler(DATASET), **options)


def lists(batches):
    return [batch.tolist() for batch in batches]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(tfs.DistributedShardSampler(DATASET))


def naive_calls():
    batches = BatchSampler(tfs.DistributedShardSampler(DATASET), BATCH, drop_last=False)
    calls = {
        "ShardLoader": (tfs.ShardLoader(DATASET, BATCH), {}),
        "make_loader": (tfs.make_loader(DATASET, BATCH, train=False), {}),
        "workers": (stock_loader(num_workers=1), {}),
        "split_batches": (stock_loader(), {"split_batches": True}),
        "dispatch_batches": (stock_loader(num_workers=1), {"dispatch_batches": True}),
        "stateful": (stock_loader(), {"use_stateful_dataloader": True}),
        "batch_sampler": (DataLoader(DATASET, batch_sampler=batches), {}),
        "batch_size=None": (DataLoader(DATASET, None, sampler=batches), {}),
        "stream": (DataLoader(Stream(), BATCH), {"dispatch_batches": False}),
        "dispatch_batches without workers": (stock_loader(), {"dispatch_batches": True}),
    }

    def read(loader, options):
        list(accelerator_with(**options).prepare(loader))

    return {name: error_of(read, *call) for name, call in calls.items()}


def sharded_by_accelerate():
    """A sampler for one rank leaves the splitting to Accelerate, which is no fault."""
    dataset = tfs.AuditedDataset(DATASET)
    sampler = tfs.DistributedShardSampler(dataset, num_replicas=1)
    list(Accelerator().prepare(DataLoader(dataset, 3, sampler=sampler)))
    return audit(dataset)


def accumulating(make_loader, checkpoint):
    """Return the batches, and whether the gradients sync, of a run that is resumed at step 2."""
    found = []
    for steps in (2, None):
        accelerator = Accelerator(gradient_accumulation_steps=3)
        loader = accelerator.prepare(prepare(accelerator, make_loader()))
        list(prepare(accelerator, tfs.ShardLoader(DATASET, BATCH, train=False)))
        if steps is None:
            accelerator.load_state(checkpoint)
            next(iter(loader))
        for batch in islice(loader, steps):
            with accelerator.accumulate():
                found.append([batch.tolist(), accelerator.sync_gradients])
        if steps:
            accelerator.save_state(checkpoint)
            dist.barrier()
    return found


def epochs():
    accelerator = Accelerator()
    loader = prepare(accelerator, tfs.make_loader(DATASET, BATCH))
    found = {"passes": lists(loader) + lists(loader)}
    loader.set_epoch(1)
    found["named"] = lists(loader)
    loader.set_epoch(0)
    return found | {"forever": lists(islice(loader.forever(), 2 * len(loader)))}


def gathered(size, **options):
    accelerator = Accelerator()
    loader = prepare(accelerator, tfs.ShardLoader(range(size), 2, train=False, **options))
    return [index for batch in loader for index in accelerator.gather_for_metrics(batch).tolist()]


def evaluations():
    dataset, found = tfs.AuditedDataset(range(SIZE + 1)), {}
    list(prepare(accelerator_with(even_batches=False), tfs.ShardLoader(dataset, 4, train=False)))
    found["uneven"] = audit(dataset)

    dataset = tfs.AuditedDataset(DATASET)
    options = {"partition": SOURCES["partition"], "shuffle": False, "tail": "uneven"}
    sampler = tfs.DistributedShardSampler(dataset, **options)
    list(prepare(Accelerator(), tfs.ShardLoader(dataset, 4, train=False, sampler=sampler)))
    found["partition"] = audit(dataset, list(sampler))
    return found | {"gathered": [gathered(size) for size in range(1, 14)]}


def devices(device_placement):
    """Return where the batches of loaders with ``device=`` arrive. ``prepare`` rebuilds some."""
    accelerator = Accelerator(device_placement=device_placement)
    loaders = [
        make(DATASET, BATCH, train=train, device="cpu" if device_placement else "meta")
        for make in (tfs.ShardLoader, tfs.make_loader)
        for train in (True, False)
    ]
    with patch.object(Accelerator, "device", torch.device("meta" if device_placement else "cpu")):
        return [next(iter(prepare(accelerator, loader))).device.type for loader in loaders]


def micro_batch():
    """DeepSpeed itself needs a GPU, but its plugin says what it would be told."""
    accelerator = Accelerator()
    with patch.dict(os.environ):
        plugin = DeepSpeedPlugin(zero_stage=0)
    with patch.object(AcceleratorState, "deepspeed_plugin", plugin):
        before = plugin.is_auto("train_micro_batch_size_per_gpu")
        prepare(accelerator, stock_loader())
    return before, plugin.get_value("train_micro_batch_size_per_gpu")


def refusals():
    accelerator = Accelerator()
    # Accelerate runs no tensor parallelism on CPUs.
    with patch.object(accelerator.state, "parallelism_config", ParallelismConfig(tp_size=2)):
        replica = error_of(prepare, accelerator, stock_loader())
    with patch.object(accelerator.state, "parallelism_config", ParallelismConfig(sp_size=2)):
        ulysses = error_of(prepare, accelerator, stock_loader())
    return {
        "replica": replica,
        "ulysses": ulysses,
        "foreign": error_of(prepare, accelerator, DataLoader(DATASET, BATCH)),
        "split": error_of(prepare, accelerator_with(split_batches=True), stock_loader()),
        "skip": error_of(skip_first_batches, prepare(accelerator, stock_loader()), 1),
        "train": error_of(prepare, accelerator, stock_loader(), train="yes"),
    }


def drawn_orders():
    def alone(**options):
        return tfs.make_loader(DATASET, BATCH, num_replicas=1, **options)

    accelerator = Accelerator()
    with patch.object(accelerator.state, "parallelism_config", ParallelismConfig(tp_size=2)):
        replica = error_of(prepare, accelerator, alone())
    return {
        "split": error_of(list, accelerator.prepare(alone())),
        "replica": replica,
        "saved": error_of(prepare(accelerator, alone()).state_dict),
        "seeded": lists(accelerator.prepare(alone(seed=3))),
    }


def own_draws():
    """Each rank seeds torch in its own way. Return its draws, unbroken and after a resume."""
    found = []
    for resumes in (False, True):
        torch.manual_seed(dist.get_rank())
        accelerator, sampler = Accelerator(), tfs.DistributedShardSampler(DATASET, num_replicas=1)
        dataset = tfs.TransformedDataset(DATASET, lambda _: torch.rand(()))
        batches = iter(prepare(accelerator, tfs.ShardLoader(dataset, BATCH, sampler=sampler)))
        if resumes:
            accelerator.load_state(FOLDER / "own draws")
        else:
            next(batches)
            accelerator.save_state(FOLDER / "own draws")
            dist.barrier()
        found.append(lists(batches))
    return found


def first_launch():
    yield "accelerate drawn", drawn_orders()
    yield "accelerate own draws", own_draws()
    yield "accelerate naive", naive_calls()
    yield "accelerate alone", sharded_by_accelerate()
    loaders = {
        "shared": partial(stock_loader, num_workers=1),
        "tokens": partial(token_loader, DATASET),
    }
    for name, make_loader in loaders.items():
        yield f"accelerate {name}", accumulating(make_loader, FOLDER / f"accumulating {name}")
    yield "accelerate epochs", epochs()
    yield "accelerate evaluations", evaluations()
    yield "accelerate devices", [devices(placement) for placement in (False, True)]
    yield "accelerate micro batch", micro_batch()
    yield "accelerate refusals", refusals()


def second_launch():
    yield "accelerate evaluations", evaluations()
