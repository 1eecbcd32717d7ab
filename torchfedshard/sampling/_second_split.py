"""Notices a framework that splits a rank's samples among the ranks once more."""

import inspect
import traceback
from typing import Any

from torchfedshard._distributed.ranks import Ranks


def refuse_second_split(ranks: Ranks) -> None:
    """Raise if Accelerate is reading the sampler in order to share it out among its processes.

    Accelerate tells a sampler nothing, so it shows only among the callers.
    """
    if ranks.world_size == 1:
        return
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if is_accelerate and (num_shares := _num_shares(frame.f_locals.get("self"))) > 1:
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
