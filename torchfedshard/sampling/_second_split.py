"""Notices a framework that splits a rank's samples among the ranks once more."""

import inspect

from torchfedshard._distributed.ranks import Ranks

_CALLERS_TO_CHECK = 24


def refuse_second_split(ranks: Ranks) -> None:
    """Raise if Accelerate is reading the sampler in order to share it out among its processes.

    Accelerate tells a sampler nothing, so it shows only among the callers.
    """
    frame = inspect.currentframe()
    for _ in range(_CALLERS_TO_CHECK if ranks.world_size > 1 else 0):
        if frame is None:
            return
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            caller = frame.f_locals.get("self")
            if getattr(caller, "num_processes", None) == ranks.world_size:
                raise ValueError(
                    "Accelerate is splitting this rank's samples among the ranks once more, so "
                    "most would never be read; use torchfedshard.integrations.accelerate.prepare "
                    "for the loader, or torchfedshard.integrations.transformers.ShardTrainer"
                )
        frame = frame.f_back
