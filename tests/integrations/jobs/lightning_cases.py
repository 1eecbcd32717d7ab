"""ShardCallback under each kind of checkpoint; ShardLoader in evaluation, and through Fabric."""

import warnings
from functools import partial

import lightning as L
import pytorch_lightning
import torch
import torch.distributed as dist
from framework_job import (
    BATCH,
    FOLDER,
    SETUP,
    SIZE,
    TRAIN_SET,
    Model,
    audit,
    error_of,
    numbered,
    run,
    run_with_stops,
    stored,
    token_loader,
)
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader, Subset
from torchmetrics import MeanMetric

import torchfedshard as tfs
from torchfedshard.integrations.lightning import ShardCallback

EPOCHS = SETUP["short epochs"]


def shard_loader(partition=None, **options):
    sampler = tfs.DistributedShardSampler(TRAIN_SET, partition=partition)
    return tfs.ShardLoader(TRAIN_SET, BATCH, sampler=sampler, **options)


def two_loaders():
    return {"long": shard_loader(), "short": tfs.ShardLoader(numbered(12), 2)}


def growing(epoch):
    return tfs.Partition.from_indices(SETUP["growing"][epoch])


def module_for(model, loader, package=L.pytorch, estimates=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.metric, self.validated = model, MeanMetric(), []

        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return tfs.ShardLoader(numbered(5), 2, train=False)

        def training_step(self, batch, batch_idx):
            if isinstance(batch, dict):
                batch = map(torch.cat, zip(*batch.values(), strict=True))
            loss = self.model(*batch)["loss"]
            model.batches[-1] = [self.current_epoch, batch_idx, model.batches[-1]]
            return loss

        def validation_step(self, batch):
            correct = self.model(batch[0]).argmax(1) == batch[1]
            self.metric.update(correct)
            self.log_dict({"mean": correct.float().mean(), "metric": self.metric}, sync_dist=True)

        test_step = validation_step

        def predict_step(self, batch):
            return batch[0][:, 0].long().tolist()

        def on_validation_end(self):
            self.validated.append(self.global_step)

        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Module()


def trainer_for(*callbacks, package=L.pytorch, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        callbacks=list(callbacks),
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        **{"max_epochs": EPOCHS, "strategy": "ddp"} | quiet | options,
    )


def fit(model, checkpoint, hooks=("on_train_batch_end",), loader=shard_loader, **options):
    """Saves in ``hooks``, ahead of ShardCallback, or without any when ``max_steps`` ends it."""
    package = options.pop("package", L.pytorch)
    module = module_for(model, loader, package, options.pop("estimates", False))
    callbacks = options.pop("callbacks", [ShardCallback()])
    if not hooks and model.stop_at is not None:
        done = torch.load(checkpoint)["global_step"] if checkpoint.exists() else 0
        options["max_steps"] = done + model.stop_at

    def save(self, trainer, *_):
        trainer.save_checkpoint(checkpoint)

    saver = type("Saver", (package.Callback,), dict.fromkeys(hooks, save))()
    trainer = trainer_for(saver, *callbacks, package=package, **options)
    trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None)
    if not hooks:
        trainer.save_checkpoint(checkpoint)
    return module.validated


WORKERS = partial(shard_loader, num_workers=1, persistent_workers=True)
FITS = {
    "each step": {},
    "limit and workers": {"limit_train_batches": 3, "loader": WORKERS},
    "max_steps": {"max_steps": 1000},
    "ended by max_steps": {"hooks": ()},
    "exception": {"hooks": ["on_exception"]},
    "validation": {"hooks": ["on_validation_end"], "val_check_interval": 1},
    "limit and validation": {"hooks": ["on_validation_end"], "limit_train_batches": 3},
    "epoch start": {"hooks": ["on_train_epoch_start"]},
    "epoch end": {"hooks": ["on_train_epoch_end"], "max_steps": 1000},
    "estimate and reload": {"estimates": True, "reload_dataloaders_every_n_epochs": 1},
    "pytorch_lightning": {"package": pytorch_lightning},
    "tokens": {"loader": partial(token_loader, TRAIN_SET), "use_distributed_sampler": False},
    "growing": {"loader": partial(shard_loader, growing)},
}


def evaluations():
    """Lightning rebuilds a loader to predict, in one way if a hook made it and else in another."""
    found, trainer = {}, trainer_for(ShardCallback())
    for make in (tfs.ShardLoader, tfs.make_loader):
        for in_hook in (False, True):
            module = module_for(Model(), None)
            build = partial(make, tfs.ArrayDataset(numbered(5).tensors), batch_size=2, train=False)
            if in_hook:
                module.val_dataloader = module.test_dataloader = module.predict_dataloader = build
            given = [] if in_hook else [build()]
            found[f"{make.__name__} in_hook={in_hook}"] = {
                "validate": trainer.validate(module, *given, verbose=False)[0],
                "test": trainer.test(module, *given, verbose=False)[0],
                "predict": trainer.predict(module, *given),
            }
    return found


def overfitting():
    """Each rank has a client, whose samples are kept apart by the sampler or by a Subset."""
    clients = tfs.Partition.from_indices([range(SIZE // 2), range(SIZE // 2, SIZE)])
    own, dataset, found = clients[dist.get_rank()], tfs.AuditedDataset(TRAIN_SET), {}

    def with_sampler():
        sampler = tfs.DistributedShardSampler(dataset, partition=clients)
        return tfs.ShardLoader(dataset, BATCH, sampler=sampler)

    options = {"overfit_batches": 2, "max_epochs": 1, "use_distributed_sampler": False}
    subset = partial(DataLoader, Subset(dataset, own), BATCH)
    for name, loader in {"sampler": with_sampler, "subset": subset}.items():
        dataset.reset()
        trainer_for(**options).fit(module_for(Model(), loader))
        found[name] = audit(dataset, own)
    trainer = trainer_for(ShardCallback(), **options)
    return found | {"callback": error_of(trainer.fit, module_for(Model(), with_sampler))}


def refusals():
    stateless = partial(tfs.make_loader, TRAIN_SET, BATCH)
    loaders = {"make_loader": stateless, "tokens": partial(token_loader, TRAIN_SET)}
    unsaved = FOLDER / "never saved"
    found = {name: error_of(fit, Model(), unsaved, loader=each) for name, each in loaders.items()}
    saved = torch.load(FOLDER / "lightning each step at 1")
    for name, change in {"newer": {"version": 3}, "two loaders": {"loaders": [{}, {}]}}.items():
        path = FOLDER / f"{name} {dist.get_rank()}"
        torch.save(saved | {"torchfedshard": saved["torchfedshard"] | change}, path)
        found[name] = error_of(fit, Model(), path)
    del saved["torchfedshard"]
    torch.save(saved, path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Model(), path, hooks=["on_exception"], max_epochs=1)
    found["no record"] = [str(warning.message) for warning in caught]
    for name, hooks in {"a step": ["on_train_batch_end"], "max_steps": ()}.items():
        bare = partial(fit, hooks=hooks, callbacks=[])
        run(bare, f"no callback, {name}", stop_at=2)
        found[f"no callback after {name}"] = error_of(
            bare, Model(), FOLDER / f"no callback, {name}"
        )
    return found


class StopsAt(L.Callback):
    """Ends the fit after a batch, as ``max_time`` does."""

    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop = len(module.model.batches) == module.model.stop_at


def accumulating(hook):
    """Stops in epoch 1, after one update of two batches and the first batch of the next."""
    callbacks = [ShardCallback(), *[StopsAt()] * (hook != "on_exception")]
    train = partial(fit, hooks=[hook], accumulate_grad_batches=2, callbacks=callbacks)
    run(train, f"accumulating {hook}", stop_at=7)
    resume = partial(fit, hooks=["on_exception"], accumulate_grad_batches=2)
    return run(resume, f"accumulating {hook}")


def from_stored(version):
    saved, path = torch.load(FOLDER / "lightning each step at 5"), f"stored {dist.get_rank()}"
    saved["torchfedshard"] = stored(version)["lightning position"]
    saved["loops"]["fit_loop"]["state_dict"]["combined_loader"] = saved["torchfedshard"]["loaders"]
    torch.save(saved, FOLDER / path)
    return run(partial(fit, hooks=["on_exception"]), path)


def drawn_loader():
    return tfs.ShardLoader(TRAIN_SET, 2 * BATCH, num_replicas=1)


def with_drawn_seeds(name, stops):
    """Each rank draws its own order, and torch's generator is never seeded as before."""
    options = FITS[name] | {"loader": drawn_loader}
    torch.manual_seed(dist.get_rank())
    return run_with_stops(f"lightning drawn {name} {stops}", partial(fit, **options), stops)


def fitting_twice():
    callback, models = ShardCallback(), [Model(), Model()]
    for model in models:
        trainer_for(callback, max_epochs=1).fit(module_for(model, drawn_loader))
    return [model.batches for model in models]


def from_stored_without_seeds():
    """The checkpoint is from an epoch's start, when it has no state of a loader."""
    saved, path = torch.load(FOLDER / "lightning epoch start at 4"), f"old {dist.get_rank()}"
    del saved["torchfedshard"]["seeds"]
    saved["torchfedshard"]["version"] = 1
    torch.save(saved, FOLDER / path)
    return run(partial(fit, hooks=["on_exception"], loader=drawn_loader), path)


def tensor_parallel(has_group, **options):
    class Module(L.LightningModule):
        def configure_model(self):
            self.model = Model()

        def train_dataloader(self):
            group = self.device_mesh["data_parallel"] if has_group else None
            return tfs.ShardLoader(TRAIN_SET, BATCH, group=group, **options)

        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    module = Module()
    return (
        error_of(trainer_for(strategy=strategy, max_epochs=1).fit, module) or module.model.batches
    )


def fabric_counting_a_peek():
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=dist.get_world_size())
    fabric.launch()
    loader = fabric.setup_dataloaders(own := shard_loader())
    own.load_state_dict(own.state_dict(consumed=2))
    next(iter(loader))
    return [inputs[:, 0].long().tolist() for _ in range(2) for inputs, _ in loader]


def through_fabric(model, checkpoint, sets_epoch, peeks, saves_after_loop):
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=dist.get_world_size())
    fabric.launch()
    own = shard_loader(num_workers=int(sets_epoch and peeks))
    loader = fabric.setup_dataloaders(own)
    if checkpoint.exists():
        fabric.load(checkpoint, {"loader": loader})
    else:
        fabric.save(checkpoint, {"loader": loader})
    first_epoch = loader.sampler.epoch
    if peeks:
        next(iter(loader if sets_epoch else own))
    for epoch in range(first_epoch, EPOCHS):
        if sets_epoch:
            own.set_epoch(epoch)
        for inputs, _ in loader:
            model(inputs)
            fabric.save(checkpoint, {"loader": loader})
        if saves_after_loop:
            fabric.save(checkpoint, {"loader": loader})


def first_launch():
    for name, (stops, _) in SETUP["fits"].items():
        yield run_with_stops(f"lightning {name}", partial(fit, **FITS[name]), stops)
    for stops in ([], [2, 5]):
        yield run_with_stops(f"lightning two {stops}", partial(fit, loader=two_loaders), stops)
    yield "lightning position", torch.load(FOLDER / "lightning each step at 5")["torchfedshard"]
    for options in SETUP["fabric"]:
        train = partial(through_fabric, **options)
        yield run_with_stops(f"fabric {list(options.values())}", train, SETUP["fabric stops"])
    yield "lightning evaluations", evaluations()
    for hook in ("on_exception", "on_train_epoch_end"):
        yield f"lightning accumulating {hook}", accumulating(hook)
    yield "lightning stored", [from_stored(version) for version in SETUP["stored"]]
    yield "lightning tensor parallel", [tensor_parallel(has_group) for has_group in (False, True)]
    yield "lightning tensor parallel drawn", tensor_parallel(False, num_replicas=1)
    for name, stops in SETUP["drawn fits"].items():
        yield with_drawn_seeds(name, [])
        yield with_drawn_seeds(name, stops)
    yield "lightning twice", fitting_twice()
    yield "lightning without seeds", from_stored_without_seeds()
    yield "fabric peek", fabric_counting_a_peek()
    yield "lightning overfitting", overfitting()
    yield "lightning refusals", refusals()


def second_launch():
    yield "lightning evaluations", evaluations()
    yield "lightning resized", run(fit, "lightning each step at 5")
    yield "lightning tokens", run(partial(fit, **FITS["tokens"]), "lightning tokens at 1")
