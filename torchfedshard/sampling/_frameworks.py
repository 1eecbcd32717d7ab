"""Refuses what a framework would do wrong with a sampler, unknown to the user.

None of them tells a sampler anything, so they are found among its callers. That is only ever used
to raise, never to choose what is read.
"""

import inspect
import traceback
from itertools import islice
from typing import Any

from torchfedshard._distributed.ranks import Ranks

_ACCELERATE = "accelerate.data_loader"
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def refuse_misuse(ranks: Ranks) -> None:
    """Raise if the framework that is reading the sampler would lose or mismatch samples."""
    for module, caller in _callers(_ACCELERATE, _TORCHDATA, *_LIGHTNING):
        if module == _ACCELERATE:
            _refuse_second_split(caller, ranks)
        elif module == _TORCHDATA:
            _refuse_resume_by_count(caller)
        elif hasattr(caller, "trainer"):
            _refuse_split_replica(caller.trainer, ranks)


def states_resumed_by_lightning() -> list[Any]:
    """Return the loaders' states with which Lightning is resuming, if it has no ShardCallback."""
    for _, loop in _callers(*_LIGHTNING):
        if states := getattr(loop, "_combined_loader_states_to_load", None):
            trainer = loop.trainer
            kinds = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
            # Under a limit, a state from an epoch's end lies in mid-epoch too.
            is_limited = trainer.limit_train_batches != 1.0
            return [] if "ShardCallback" in kinds or is_limited else list(states)
    return []


def _callers(*modules: str) -> list[tuple[str, Any]]:
    """Return the objects of these modules whose methods have led to the present call."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [
        (module, frame.f_locals["self"])
        for frame in frames
        if (module := frame.f_globals.get("__name__") or "").startswith(modules)
        and "self" in frame.f_locals
    ]


def _refuse_second_split(caller: Any, ranks: Ranks) -> None:
    # Accelerate's shards know their number. Its dispatcher deals rank 0's batches to all.
    num_shares = getattr(getattr(caller, "state", caller), "num_processes", 1)
    if num_shares > 1 and ranks.world_size > 1:
        raise ValueError(
            f"the sampler gives this rank one of {ranks.world_size} shares, and Accelerate is "
            f"splitting that among {num_shares} processes again, so samples would never be "
            "read; use torchfedshard.integrations.accelerate.prepare in place of "
            "accelerator.prepare(loader), or torchfedshard.integrations.transformers"
            ".ShardTrainer in place of _get_train_sampler"
        )


def _refuse_resume_by_count(iterator: Any) -> None:
    if isinstance(getattr(iterator, "_sampler_iter", None), islice):
        raise ValueError(
            "StatefulDataLoader has saved only a count of batches, which says neither the epoch "
            "nor the number of ranks, since it does not look inside this batch_sampler; use "
            "ShardLoader, or the BatchSampler of torchdata.stateful_dataloader.sampler"
        )


def _refuse_split_replica(trainer: Any, ranks: Ranks) -> None:
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    if replicas < trainer.world_size and replicas < ranks.world_size:
        raise ValueError(
            f"the sampler has num_replicas={ranks.world_size}, but Lightning runs {replicas} "
            "copies of the model, whose ranks need the same batches; pass "
            'group=self.device_mesh["data_parallel"]'
        )
