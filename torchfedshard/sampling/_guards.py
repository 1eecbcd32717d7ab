"""Notices set-ups in which many samples would be lost or repeated without a word."""

from torchfedshard._core.warn import warn
from torchfedshard.sampling._epoch import EpochPlan
from torchfedshard.sampling._options import Options

_TOLERATED_SHARE = 0.1


def warn_of_costly_tail(plan: EpochPlan, options: Options, world_size: int) -> None:
    """For a tail rule that the user did not name, on sources of unequal size."""
    if plan.source.sizes is None or options.num_samples is not None:
        return
    reads = plan.lengths().longest * world_size
    if abs(reads - plan.draws) > max(world_size, _TOLERATED_SHARE * plan.draws):
        rule = "short ranks repeat theirs" if reads > plan.draws else "long ranks leave some out"
        warn(
            f"the ranks hold unequal numbers of samples, and {rule}: an epoch has {reads:,} reads "
            f"of {plan.draws:,} samples. Give DistributedShardSampler tail={options.tail!r} if "
            "that is meant, or tail='uneven' to read each sample once"
        )
