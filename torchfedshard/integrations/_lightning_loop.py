"""Reads and corrects the counters of Lightning's fit loop, for which it has no public calls."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torchfedshard.loading._shard_loader import ShardLoader

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class BatchesDone(NamedTuple):
    in_epoch: int
    in_all: int
    epoch_has_ended: bool


def epoch_of(trainer: Any) -> int:
    epoch: int = trainer.fit_loop.epoch_progress.current.processed
    return epoch


def batches_done(trainer: Any) -> BatchesDone:
    steps = trainer.fit_loop.epoch_loop.batch_progress
    done = steps.current.processed
    # Lightning marks the last batch before it trains on it.
    has_ended = steps.is_last_batch and done == steps.current.ready
    has_ended |= done >= trainer.num_training_batches
    return BatchesDone(done, steps.total.processed, has_ended)


def skip_batches(trainer: "Trainer", count: int) -> None:
    """Add ``count``, which may be negative, to Lightning's count of this epoch's batches."""
    trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(count)


def training_loaders(trainer: Any) -> list[object]:
    return list(trainer.fit_loop._combined_loader.flattened)


def rewrite_counters(
    loop: dict[str, Any], epoch: int, batches: int, total: int, ended: bool
) -> bool:
    """Write the saved progress into a checkpoint's counters. Return whether it is in mid-epoch.

    Lightning's own counters cannot be trusted. It counts an epoch that ``max_steps`` cut short as
    done. After some restarts they also drift apart, so that a checkpoint from mid-epoch looks like
    one from an epoch's end.
    """
    epochs, steps = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    at_batch_end = steps["current"]["completed"] < steps["current"]["processed"]
    at_batch_end &= total == steps["total"]["processed"]  # If not, that batch is read again.
    # Saved in the epoch's last validation: Lightning has yet to call the hooks of its end.
    hooks_are_due = ended and not at_batch_end and epochs["current"]["processed"] == epoch
    is_within = hooks_are_due or (batches > 0 and not ended)

    begun = epoch + (batches > 0)
    counts = _counts(begun, begun - is_within, begun - is_within)
    epochs.update(total=counts, current=counts)
    for name, count in (("current", batches), ("total", total)):
        steps[name] = _counts(count, count, count - (at_batch_end and is_within))
    steps["is_last_batch"] = hooks_are_due
    if at_batch_end and not is_within:  # The loggers' step, which Lightning counts a little later.
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    if ended or not is_within:
        loop["state_dict"].pop("combined_loader", None)
    return is_within


def end_epoch(trainer: Any) -> None:
    """Let no batch follow in this epoch, though ``limit_train_batches`` has left some unread."""
    trainer.fit_loop._data_fetcher.done = True


def measure_epoch(trainer: Any) -> None:
    """Update the number of batches, which Lightning takes from epoch 0 for all epochs."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    loaders = loop._combined_loader
    limits = [
        _limited(loader, limit) if isinstance(loader, ShardLoader) else old
        for loader, old in zip(loaders.flattened, loaders.limits, strict=True)
    ]
    if limits != loaders.limits:
        loaders.limits = limits
        iter(loop._data_fetcher)
        loop.max_batches = loop._data_fetcher.length or loop.max_batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))


def count_samples_as_floats(trainer: Any) -> None:
    """Keep Lightning from rounding the ranks' mean count of samples, which skews a logged mean."""
    for metric in trainer._results.values():
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)


def _limited(loader: ShardLoader, limit: int | float) -> int:
    return min(len(loader), limit) if isinstance(limit, int) else int(len(loader) * limit)


def _counts(begun: int, processed: int, completed: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": processed, "completed": completed}
