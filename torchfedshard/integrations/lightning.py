"""The adapter for Lightning's ``Trainer``, from ``lightning`` or ``pytorch_lightning``."""

import importlib
import importlib.util
from dataclasses import asdict, dataclass
from typing import Any

from torchfedshard._core.arguments import check_version
from torchfedshard._core.warn import warn
from torchfedshard.integrations import _lightning_loop
from torchfedshard.integrations._loaders import sampler_of
from torchfedshard.loading._shard_loader import ShardLoader

__all__ = ["ShardCallback"]

_CHECKPOINT_KEY = "torchfedshard"
_FORMAT_VERSION = 1

# Each of the two packages takes only callbacks of its own class.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_MODULES = [module for name, module in _PACKAGES.items() if importlib.util.find_spec(name)]
_BASES: Any = [importlib.import_module(name).Callback for name in _MODULES or ["lightning"]]


@dataclass
class _Position:
    """Where training stood after its latest whole step. Checkpoints store these fields."""

    epoch: int
    batches: int
    """How many batches of the epoch were trained on."""
    total_batches: int
    ended: bool
    loaders: list[dict[str, Any]]
    version: int = _FORMAT_VERSION


class ShardCallback(*_BASES):  # type: ignore[misc]
    """Makes Lightning's epochs, its resume and its logged means exact with a ``ShardLoader``.

    A resumed run gets the very batches of an unbroken one, from any checkpoint that was written
    with this callback. On another number of ranks, it gets the samples that were still unread.

    By itself, Lightning leaves out the rest of an epoch that ``max_steps`` or ``max_time`` ended,
    the batch that raised an exception, and the batches of an open gradient accumulation. It cuts
    all epochs to the first one's length, and rounds down the ranks' mean count of samples, which
    inflates a logged mean. The callback corrects that through counters of the fit loop that have
    no public interface, so it is made for one release of Lightning.

    Raises:
        TypeError: When training starts, if it does not read a ``ShardLoader``.

    Examples:
        >>> import lightning as L
        >>> trainer = L.Trainer(callbacks=[ShardCallback()], accelerator="cpu", logger=False)
    """

    resumes_shard_loaders = True
    """Marks this callback for ``ShardLoader``, which refuses a resume in mid-epoch without it."""

    def __init__(self) -> None:
        self._position: _Position | None = None
        self._resumes_within_epoch = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.setup_data()  # Lightning may be about to reload the loaders.
        _check_loaders(trainer)
        # Lightning calls no hook at the start of an epoch that it resumes.
        _begin_epoch(trainer)
        if self._position is not None:
            if self._resumes_within_epoch:
                _resume(trainer, self._position)
            else:  # With max_steps, it would go on counting the batches of the last epoch.
                trainer.fit_loop.epoch_loop.restarting = False
        self._resumes_within_epoch = False

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        epoch = _begin_epoch(trainer)
        total = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        self._position = _Position(epoch, 0, total, False, [])

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._note_step(trainer, trainer.fit_loop.epoch_progress.current.processed)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any
    ) -> None:
        _lightning_loop.count_samples_as_floats(trainer)

    def on_test_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        _lightning_loop.count_samples_as_floats(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._position is None:
            return
        total = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        if total > self._position.total_batches:  # Saved by a callback that runs before this one.
            self._note_step(trainer, self._position.epoch)
        checkpoint[_CHECKPOINT_KEY] = asdict(self._position)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint["loops"]["fit_loop"]
        self._position = at = _read_position(checkpoint.get(_CHECKPOINT_KEY))
        steps = loop["epoch_loop.batch_progress"]
        if at is not None:
            within = _lightning_loop.rewrite_counters(
                loop, at.epoch, at.batches, at.total_batches, at.ended
            )
            self._resumes_within_epoch = within
        elif steps["current"]["ready"] and not steps["is_last_batch"]:
            warn(
                "the checkpoint was written in mid-epoch without ShardCallback, so the rest of "
                "that epoch may skip or repeat samples; an epoch's end resumes exactly"
            )

    def _note_step(self, trainer: Any, epoch: int) -> None:
        steps = trainer.fit_loop.epoch_loop.batch_progress
        batches, total = steps.current.processed, steps.total.processed
        # Lightning marks the last batch before it trains on it.
        ended = steps.is_last_batch and batches == steps.current.ready
        ended |= batches >= trainer.num_training_batches
        if batches % trainer.accumulate_grad_batches and not ended:
            return  # A checkpoint has no gradients, so these batches must be read again.
        states = [loader.state_dict() for loader in _shard_loaders(trainer)]
        self._position = _Position(epoch, batches, total, ended, states)


def _shard_loaders(trainer: Any) -> list[ShardLoader]:
    loaders = _lightning_loop.training_loaders(trainer)
    return [each for each in loaders if isinstance(each, ShardLoader) and sampler_of(each)]


def _check_loaders(trainer: Any) -> None:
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


def _begin_epoch(trainer: Any) -> int:
    epoch: int = trainer.fit_loop.epoch_progress.current.processed
    for loader in _shard_loaders(trainer):
        loader.set_epoch(epoch)
    _lightning_loop.measure_epoch(trainer)
    return epoch


def _resume(trainer: Any, position: _Position) -> None:
    if position.ended:
        _lightning_loop.end_epoch(trainer)
        return
    loaders = _shard_loaders(trainer)
    if len(loaders) != len(position.loaders):
        raise ValueError(
            f"the checkpoint has the positions of {len(position.loaders)} ShardLoaders, but "
            f"train_dataloader returns {len(loaders)}; return those that it was saved with"
        )
    left = []
    for loader, state in zip(loaders, position.loaders, strict=True):
        loader.load_state_dict(state)
        loader.set_epoch(position.epoch)
        left.append(len(loader) - loader.step)

    # Lightning ends an epoch by its count of batches, which is another on other ranks.
    total, longest = trainer.num_training_batches, max(map(len, loaders))
    if total <= longest:
        done = total - max(n for n, each in zip(left, loaders, strict=True) if len(each) == longest)
        if total < longest:  # Under a limit, the batches that were trained on count against it.
            done = max(done, min(position.batches, total - 1))
        trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(done - position.batches)


def _read_position(saved: dict[str, Any] | None) -> _Position | None:
    if saved is None:
        return None
    check_version(saved["version"], _FORMAT_VERSION, "ShardCallback's part of the checkpoint")
    return _Position(**saved)
