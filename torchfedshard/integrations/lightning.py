"""The adapter for Lightning's ``Trainer``, from ``lightning`` or ``pytorch_lightning``."""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torchfedshard._core.arguments import check_version
from torchfedshard._core.warn import warn
from torchfedshard._distributed.communicator import Communicator
from torchfedshard._distributed.ranks import has_process_group
from torchfedshard.integrations import _lightning_loop
from torchfedshard.integrations._loaders import sampler_of
from torchfedshard.loading._loader import DrawnSeeds, adopt_seeds, drawn_seeds_of, has_own_draw
from torchfedshard.loading._shard_loader import ShardLoader
from torchfedshard.sampling._positions.state import State

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["ShardCallback"]

_CHECKPOINT_KEY = "torchfedshard"
_FORMAT_VERSION = 2

# Each of the two packages accepts only its own Callback class, so ours derives from all installed.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_MODULES = [module for name, module in _PACKAGES.items() if importlib.util.find_spec(name)]
_BASES: Any = [importlib.import_module(name).Callback for name in _MODULES or ["lightning"]]

_SeedsByRank = list[list[list[int | None]]]
"""Each loader's ``DrawnSeeds``: for each rank, or only once if all ranks have the same."""


@dataclass
class _Progress:
    """Where training stood after its latest whole step. Checkpoints store these fields."""

    epoch: int
    batches: int
    """How many batches of the epoch were trained on."""
    total_batches: int
    ended: bool
    loaders: Sequence[State]
    seeds: _SeedsByRank | None
    """``None`` in a checkpoint of version 1, when the order of every unseeded loader had seed 0."""
    version: int = _FORMAT_VERSION


class ShardCallback(*_BASES):  # type: ignore[misc]
    """Makes Lightning's epochs, its resume and its logged means exact with a ``ShardLoader``.

    A run that resumes from any checkpoint written with this callback gets exactly the batches of an
    unbroken run, even if the loader has no ``seed``. On another number of ranks, it gets the
    samples that were still unread.

    Without the callback, a resumed run skips the rest of an epoch that ``max_steps`` or
    ``max_time`` ended, the batch that raised an exception, and the batches of an unfinished
    gradient accumulation. Lightning also cuts all epochs to the first epoch's length, and rounds
    down the ranks' mean count of samples, which inflates a logged mean. The callback corrects all
    this by changing counters of the fit loop. Those have no public interface, so the callback
    supports one release of Lightning.

    Raises:
        TypeError: Raised when training starts, if no training loader is a ``ShardLoader``.

    Examples:
        >>> import lightning as L
        >>> trainer = L.Trainer(callbacks=[ShardCallback()], accelerator="cpu", logger=False)
    """

    resumes_shard_loaders = True
    """Marks this callback for ``ShardLoader``, which refuses a resume in mid-epoch without it."""

    def __init__(self) -> None:
        self._progress: _Progress | None = None
        self._resumes_within_epoch = False
        self._seeds: _SeedsByRank | None = []
        self._has_loaded_seeds = False

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        trainer.fit_loop.setup_data()  # Lightning may be about to reload the loaders.
        _check_loaders(trainer)
        if not self._has_loaded_seeds:  # A new fit must not repeat the orders of the last one.
            self._seeds = []
        # Lightning calls no hook at the start of an epoch that it resumes.
        _begin_epoch(trainer)
        if self._progress is not None:
            if self._resumes_within_epoch:
                _resume(trainer, self._progress)
            else:  # With max_steps, Lightning would go on counting the batches of the last epoch.
                trainer.fit_loop.epoch_loop.restarting = False
        self._keep_seeds(trainer)
        self._resumes_within_epoch = self._has_loaded_seeds = False

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        epoch = _begin_epoch(trainer)
        self._keep_seeds(trainer)
        total = _lightning_loop.batches_done(trainer).in_all
        self._progress = _Progress(epoch, 0, total, False, [], self._seeds)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", *args: object, **kwargs: object
    ) -> None:
        self._note_step(trainer, _lightning_loop.epoch_of(trainer))

    def on_validation_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", *args: object, **kwargs: object
    ) -> None:
        _lightning_loop.count_samples_as_floats(trainer)

    def on_test_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", *args: object, **kwargs: object
    ) -> None:
        _lightning_loop.count_samples_as_floats(trainer)

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, object]
    ) -> None:
        if self._progress is None:
            return
        total = _lightning_loop.batches_done(trainer).in_all
        if total > self._progress.total_batches:  # Saved by a callback that runs before this one.
            self._note_step(trainer, self._progress.epoch)
        checkpoint[_CHECKPOINT_KEY] = asdict(self._progress)

    def on_load_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint["loops"]["fit_loop"]
        self._progress = at = _read_progress(checkpoint.get(_CHECKPOINT_KEY))
        steps = loop["epoch_loop.batch_progress"]
        if at is not None:
            within = _lightning_loop.rewrite_counters(
                loop, at.epoch, at.batches, at.total_batches, at.ended
            )
            self._resumes_within_epoch = within
            self._seeds, self._has_loaded_seeds = at.seeds, True
        elif steps["current"]["ready"] and not steps["is_last_batch"]:
            warn(
                "the checkpoint was written in mid-epoch without ShardCallback, so the rest of "
                "that epoch may skip or repeat samples; a checkpoint from an epoch's end resumes "
                "exactly"
            )

    def _keep_seeds(self, trainer: "Trainer") -> None:
        """Give rebuilt loaders the seeds of the loaders they replace, and keep those for saving."""
        loaders = _shard_loaders(trainer)
        if self._seeds is None:
            for loader in loaders:
                adopt_seeds(loader, DrawnSeeds(draws=None, order=0))
        elif self._seeds:
            own = self._seeds[trainer.global_rank % len(self._seeds)]
            for loader, seeds in zip(loaders, own, strict=False):
                adopt_seeds(loader, DrawnSeeds(*seeds))
        own = [list(drawn_seeds_of(loader)) for loader in loaders]
        self._seeds = [own]
        if has_process_group() and any(map(has_own_draw, loaders)):
            # Only rank 0 writes the checkpoint, so it needs the other ranks' seeds too.
            self._seeds = Communicator(None, "ShardCallback").gather(own)

    def _note_step(self, trainer: "Trainer", epoch: int) -> None:
        batches, total, ended = _lightning_loop.batches_done(trainer)
        if batches % trainer.accumulate_grad_batches and not ended:
            return  # A checkpoint has no gradients, so these batches must be read again.
        states = [loader.state_dict() for loader in _shard_loaders(trainer)]
        self._progress = _Progress(epoch, batches, total, ended, states, self._seeds)


def _shard_loaders(trainer: "Trainer") -> list[ShardLoader]:
    loaders = _lightning_loop.training_loaders(trainer)
    return [each for each in loaders if isinstance(each, ShardLoader) and sampler_of(each)]


def _check_loaders(trainer: "Trainer") -> None:
    loaders = _lightning_loop.training_loaders(trainer)
    ours = [loader for loader in loaders if sampler_of(loader) is not None]
    if not all(isinstance(loader, ShardLoader) for loader in ours):
        raise TypeError(
            "ShardCallback cannot resume a loader without state; return a ShardLoader from "
            "train_dataloader"
        )
    if not ours:
        raise TypeError(
            "ShardCallback found no ShardLoader over a DistributedShardSampler; return one from "
            "train_dataloader. Lightning replaces its sampler under overfit_batches, and that of "
            "a batch_sampler unless use_distributed_sampler=False"
        )


def _begin_epoch(trainer: "Trainer") -> int:
    epoch = _lightning_loop.epoch_of(trainer)
    for loader in _shard_loaders(trainer):
        loader.set_epoch(epoch)
    _lightning_loop.measure_epoch(trainer)
    return epoch


def _resume(trainer: "Trainer", progress: _Progress) -> None:
    if progress.ended:
        _lightning_loop.end_epoch(trainer)
        return
    loaders = _shard_loaders(trainer)
    if len(loaders) != len(progress.loaders):
        raise ValueError(
            f"the checkpoint has the positions of {len(progress.loaders)} ShardLoaders, but "
            f"train_dataloader returns {len(loaders)}; return the same loaders as when it was saved"
        )
    left = []
    for loader, state in zip(loaders, progress.loaders, strict=True):
        loader.load_state_dict(state)
        loader.set_epoch(progress.epoch)
        left.append(len(loader) - loader.step)

    # Lightning ends an epoch by counting batches, and another number of ranks changes that count.
    total, longest = trainer.num_training_batches, max(map(len, loaders))
    if total <= longest:
        done = total - max(n for n, each in zip(left, loaders, strict=True) if len(each) == longest)
        if total < longest:  # Under a limit, the batches that were trained on count against it.
            done = max(done, min(progress.batches, total - 1))
        _lightning_loop.skip_batches(trainer, int(done) - progress.batches)


def _read_progress(saved: dict[str, Any] | None) -> _Progress | None:
    if saved is None:
        return None
    what = "ShardCallback's part of the checkpoint"
    if check_version(saved["version"], _FORMAT_VERSION, what) == 1:
        saved = saved | {"seeds": None, "version": _FORMAT_VERSION}
    return _Progress(**saved)
