"""Seeds the global generators for one batch, so that its draws depend on nothing else."""

import random
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torchfedshard._core.seeds import derive_key
from torchfedshard.sampling._positions.rules import PassCount

_T = TypeVar("_T")


def pass_key(seed: int, sampler: object, epoch: int, passes: PassCount) -> int:
    """Return the key of one pass, from the loader's ``seed`` and the sampler's seed and rank."""
    found = (getattr(sampler, name, None) for name in ("seed", "rank", "num_replicas"))
    numbers = [number % 2**64 if isinstance(number, int) else 0 for number in found]
    return rank_key(seed, numbers, epoch, passes)


def rank_key(seed: int, sampler_numbers: list[int], epoch: int, passes: PassCount) -> int:
    """Return what ``pass_key`` does, given the sampler's seed, rank and number of ranks."""
    return derive_key(seed, "pass", *sampler_numbers, epoch, *passes)


def batch_seeds(key: int, first_step: int) -> Iterator[int]:
    """Yield the seeds of a pass's batches."""
    # The rest of an epoch on other ranks can be longer than a whole one, and so begin below 0.
    return map(partial(derive_key, key, "batch"), (step % 2**64 for step in count(first_step)))


def with_seed(seed: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """Call ``work`` with the generators of torch, NumPy and Python seeded, and put them back."""
    if threading.current_thread() is not threading.main_thread():  # Other threads share them.
        return work(*arguments)
    if get_worker_info() is not None:  # Nothing else draws there.
        _seed_all(seed)
        return work(*arguments)
    states = torch.get_rng_state(), _numpy_state(), random.getstate()
    try:
        _seed_all(seed)
        return work(*arguments)
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
        random.setstate(states[2])


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)  # noqa: NPY002
    if state["bit_generator"] == "MT19937":  # NumPy takes 20 times as long to set an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _seed_all(seed: int) -> None:
    # torch and NumPy would make the same stream from the same 32 bits.
    torch.default_generator.manual_seed(seed % 2**32)
    np.random.seed(seed >> 32)  # noqa: NPY002
    random.seed(seed)
