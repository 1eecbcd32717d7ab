"""Seeds the global generators for one batch, so that its draws depend on nothing else."""

import ctypes
import random
import struct
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torchfedshard._core.seeds import derive_key
from torchfedshard.datasets._reading.gpu_generators import gpu_generators, gpu_states_set_aside
from torchfedshard.sampling._positions.rules import PassCount

_T = TypeVar("_T")


def pass_key(seed: int, sampler: object, epoch: int, passes: PassCount) -> int:
    """Return the key of one pass, from the loader's ``seed`` and the sampler's seed and rank."""
    found = (getattr(sampler, name, None) for name in ("seed", "rank", "num_replicas"))
    numbers = [number % 2**64 if isinstance(number, int) else 0 for number in found]
    return rank_key(seed, numbers, epoch, passes)


def rank_key(seed: int, sampler_numbers: list[int], epoch: int, passes: PassCount) -> int:
    """Return the key of one pass. ``sampler_numbers`` are a seed, a rank and a number of ranks."""
    return derive_key(seed, "pass", *sampler_numbers, epoch, *passes)


def batch_seeds(key: int, first_step: int) -> Iterator[int]:
    """Yield the seeds of a pass's batches."""
    # After a resume on other ranks, the rest of an epoch can have more steps than a whole epoch.
    # Its first step is then negative.
    return map(partial(derive_key, key, "batch"), (step % 2**64 for step in count(first_step)))


def with_seed(seed: int, work: Callable[..., _T], *arguments: object) -> _T:
    """Call ``work`` with the generators of torch, NumPy and Python seeded, and put them back.

    torch has a generator for the CPU and one for each GPU. Outside the main thread all generators
    are left alone, because the other threads use them too.
    """
    if threading.current_thread() is not threading.main_thread():
        return work(*arguments)
    if gpu_generators():
        work = partial(_with_gpu_seed, seed, work)
    if get_worker_info() is not None:  # Nothing else draws in a worker, so nothing is put back.
        _seed_all(seed)
        return work(*arguments)
    of_torch = torch.default_generator.get_state()
    of_numpy, of_python = _NUMPY.state(), random.getstate()
    try:
        _seed_all(seed)
        return work(*arguments)
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)  # noqa: NPY002
        random.setstate(of_python)


def _with_gpu_seed(seed: int, work: Callable[..., _T], *arguments: object) -> _T:
    with gpu_states_set_aside(seed):
        return work(*arguments)


def _seed_all(seed: int) -> None:
    # torch and NumPy get different bits of the seed, since the same bits give the same stream.
    torch.default_generator.manual_seed(seed % 2**32)
    np.random.seed(seed >> 32)  # noqa: NPY002
    random.seed(seed)


class _NumpyStates:
    """Returns the state of NumPy's global generator, and remembers it while it stays the same.

    ``np.random.get_state`` takes longer than reading a small batch, and most training loops draw
    nothing from NumPy between two batches. The generator's public ``ctypes`` interface shows that
    quickly: its memory then still equals the words and the position of the last state.
    """

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}
        self._memory = b""
        """What the generator's memory holds as long as ``_state`` is right; empty if unknown."""

    def state(self) -> dict[str, Any]:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if self._memory and type(generator) is np.random.MT19937:
            memory = ctypes.string_at(generator.ctypes.state_address, len(self._memory))
            if memory == self._memory:
                return self._state
        self._state, self._memory = np.random.get_state(legacy=False), b""  # noqa: NPY002
        if type(generator) is np.random.MT19937:
            twister = self._state["state"]
            # A normal draw that NumPy has kept back can be used up without a change in that memory.
            if not self._state["has_gauss"]:
                self._memory = twister["key"].tobytes() + struct.pack("i", twister["pos"])
            twister["key"] = twister["key"].tolist()  # Setting an array takes 20 times as long.
        return self._state


_NUMPY = _NumpyStates()
