"""Raises where a framework would silently misuse a sampler, such as by splitting it again.

No framework tells a sampler that it is using it, so these guards look for one on the call stack.
What they find is only ever used to raise an error, never to choose what is read.
"""

import inspect
import traceback
from itertools import islice
from typing import Any

from torchfedshard._distributed.ranks import Ranks, discover_ranks
from torchfedshard.sampling._positions.state import State

_ACCELERATE = "accelerate.data_loader"
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def refuse_misuse(ranks: Ranks, is_order_drawn: bool) -> None:
    """Raise if the framework that is reading the sampler would lose or mismatch samples."""
    for module, caller in _callers(_ACCELERATE, _TORCHDATA, *_LIGHTNING):
        if module == _ACCELERATE:
            _refuse_second_split(caller, ranks)
            if is_order_drawn and discover_ranks().world_size > 1:
                raise drawn_order_error("Accelerate deals out one order among its processes")
        elif module == _TORCHDATA:
            _refuse_resume_by_count(caller)
        elif hasattr(caller, "trainer"):
            _refuse_split_replica(caller.trainer, ranks, is_order_drawn)


def drawn_order_error(why: str) -> ValueError:
    """Return the error for a framework whose processes must agree on the order, and ``why``."""
    return ValueError(
        "the loader has num_replicas=1 and no seed, so each process has drawn an order of its "
        f"own, but {why}; give the loader the same seed= on all processes"
    )


def states_resumed_by_lightning() -> list[State]:
    """Return the loaders' states with which Lightning is resuming, if it has no ShardCallback."""
    for _, loop in _callers(*_LIGHTNING):
        if states := getattr(loop, "_combined_loader_states_to_load", None):
            trainer = loop.trainer
            has_callback = any(hasattr(each, "resumes_shard_loaders") for each in trainer.callbacks)
            # Under limit_train_batches, a state from an epoch's end lies in mid-epoch too.
            is_limited = trainer.limit_train_batches != 1.0
            return [] if has_callback or is_limited else list(states)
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


def _refuse_second_split(caller: object, ranks: Ranks) -> None:
    # Accelerate's sharded samplers have num_processes. Its dispatcher has that in its state.
    num_processes = getattr(getattr(caller, "state", caller), "num_processes", 1)
    if num_processes > 1 and ranks.world_size > 1:
        raise ValueError(
            f"the sampler gives this rank one of {ranks.world_size} shares, and Accelerate is "
            f"splitting that among {num_processes} processes again, so samples would never be "
            "read; use torchfedshard.integrations.accelerate.prepare in place of "
            "accelerator.prepare(loader), or torchfedshard.integrations.transformers"
            ".ShardTrainer in place of _get_train_sampler"
        )


def _refuse_resume_by_count(iterator: object) -> None:
    if isinstance(getattr(iterator, "_sampler_iter", None), islice):
        raise ValueError(
            "StatefulDataLoader cannot see the sampler inside this batch_sampler, so it has saved "
            "only a count of batches, without the epoch or the number of ranks; use ShardLoader, "
            "or the BatchSampler of torchdata.stateful_dataloader.sampler"
        )


def _refuse_split_replica(trainer: Any, ranks: Ranks, is_order_drawn: bool) -> None:
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    if replicas >= trainer.world_size:
        return
    if replicas < ranks.world_size:
        raise ValueError(
            f"the sampler has num_replicas={ranks.world_size}, but Lightning runs {replicas} "
            "copies of the model, whose ranks need the same batches; pass "
            'group=self.device_mesh["data_parallel"]'
        )
    if is_order_drawn:
        raise drawn_order_error("the ranks that run one copy of the model need the same batches")
