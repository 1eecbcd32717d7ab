"""Detects random transforms whose one draw would be kept forever, or apply to a whole batch."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchfedshard.datasets._arrays.tree import named_columns
from torchfedshard.datasets._reading.gpu_generators import gpu_generators, gpu_states_set_aside
from torchfedshard.images._fuse import real_steps_only

_TORCHVISION = "torchvision.transforms"


def generator_states() -> tuple[object, ...]:
    """Return the states of the global generators, in a form that ``==`` compares."""
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002
    of_torch = [
        each.get_state().numpy().tobytes() for each in (torch.default_generator, *gpu_generators())
    ]
    return of_torch, of_numpy, random.getstate()


@contextmanager
def generators_restored() -> Iterator[None]:
    """Let a block draw from the global generators without using up any of their numbers."""
    of_numpy, of_python = np.random.get_state(legacy=False), random.getstate()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]), gpu_states_set_aside():
            yield
    finally:
        np.random.set_state(of_numpy)  # noqa: NPY002
        random.setstate(of_python)


def refuse_one_draw_for_all(read_batch: Callable[[], object], batch_size: int) -> None:
    """Read one trial batch, and raise if a step of torchvision makes one draw for all of it.

    Forward hooks show which steps run. A step has got the whole batch if the first axis of its
    input has the length ``batch_size``, so no axis of a single sample may have that length.
    """
    if _TORCHVISION not in sys.modules:
        return
    states_before: dict[torch.nn.Module, torch.Tensor] = {}
    culprits: list[torch.nn.Module] = []

    def before_step(step: torch.nn.Module, inputs: tuple[object, ...]) -> None:
        shapes = [getattr(column, "shape", ()) for _, column in named_columns(inputs, "")]
        if _is_for_one_sample(step) and any(shape[:1] == (batch_size,) for shape in shapes):
            states_before[step] = torch.get_rng_state()

    def after_step(step: torch.nn.Module, inputs: object, output: object) -> None:
        state = states_before.pop(step, None)
        if state is not None and not state.equal(torch.get_rng_state()):
            culprits.append(step)

    # If the transform fails here, it fails again when a real batch is read.
    with generators_restored(), real_steps_only(), ExitStack() as hooks, suppress(Exception):
        hooks.enter_context(register_module_forward_pre_hook(before_step))
        hooks.enter_context(register_module_forward_hook(after_step))
        read_batch()
    if culprits:
        raise ValueError(
            f"batch_transform uses torchvision's {type(culprits[0]).__name__}, which makes one "
            "draw for the whole batch; leave it out, and pass it to "
            "TransformedDataset(dataset, transform)"
        )


def _is_for_one_sample(step: object) -> bool:
    """Whether ``step`` is one of torchvision's, and its own draws are meant for a single sample."""
    if not type(step).__module__.startswith(_TORCHVISION):
        return False
    from torchvision.transforms import v2

    if isinstance(step, v2.Compose | v2.Lambda | v2.GaussianNoise):
        return False
    return not _mixes_samples(step)


def _mixes_samples(step: object) -> bool:
    """CutMix and MixUp are made for batches, and so is a random choice between them."""
    from torchvision.transforms import v2

    inner = getattr(step, "transforms", ())
    return isinstance(step, v2.CutMix | v2.MixUp) or any(map(_mixes_samples, inner))
