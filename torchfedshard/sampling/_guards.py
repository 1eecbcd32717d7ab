"""Notices set-ups in which many samples would be lost or repeated without a word."""

from typing import Any

from torch.utils.data import RandomSampler, Sampler, SequentialSampler

from torchfedshard._core.warn import warn
from torchfedshard.sampling._epoch import EpochPlan

_TOLERATED_SHARE = 0.1


def warn_of_costly_tail(plan: EpochPlan) -> None:
    """For a tail rule that the user did not name, on sources of unequal size."""
    options, world_size = plan.order.options, plan.ranks.world_size
    if len(plan.draws) == 1 or options.num_samples is not None:
        return
    reads, draws = plan.lengths().longest * world_size, sum(plan.draws.tolist())
    if abs(reads - draws) > max(world_size, _TOLERATED_SHARE * draws):
        rule = "short ranks repeat theirs" if reads > draws else "long ranks leave some out"
        warn(
            f"the ranks hold unequal numbers of samples, and {rule}: an epoch has {reads:,} reads "
            f"of {draws:,} samples. Give DistributedShardSampler tail={options.tail!r} if "
            "that is meant, or tail='uneven' to read each sample once"
        )


def warn_of_wrapped_sampler(dataset: Any) -> None:
    """Only the length of ``dataset`` counts, so a sampler in its place loses what it would draw."""
    if isinstance(dataset, Sampler) and not isinstance(dataset, RandomSampler | SequentialSampler):
        warn(
            f"dataset is a {type(dataset).__name__}, of which only the length is used, so its "
            "weights or indices are ignored; pass the dataset itself, with weights= (and "
            "epoch_size=) or partition=, or pass len(sampler) if that is meant"
        )
