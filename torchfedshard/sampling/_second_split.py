"""Notices a framework that splits a rank's samples among the ranks once more."""

from typing import Any

from torchfedshard._distributed.ranks import Ranks
from torchfedshard.sampling._callers import callers_in


def refuse_second_split(ranks: Ranks) -> None:
    """Raise if Accelerate is reading the sampler in order to share it out among its processes."""
    if ranks.world_size == 1:
        return
    for num_shares in map(_num_shares, callers_in("accelerate.data_loader")):
        if num_shares > 1:
            raise ValueError(
                f"the sampler gives this rank one of {ranks.world_size} shares, and Accelerate is "
                f"splitting that among {num_shares} processes again, so samples would never be "
                "read; use torchfedshard.integrations.accelerate.prepare in place of "
                "accelerator.prepare(loader), or torchfedshard.integrations.transformers"
                ".ShardTrainer in place of _get_train_sampler"
            )


def _num_shares(caller: Any) -> int:
    """Accelerate's shards know their number. Its dispatcher deals rank 0's batches to all."""
    return int(getattr(getattr(caller, "state", caller), "num_processes", 1))
