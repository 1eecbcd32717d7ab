"""Notices random draws where one of them would be kept, or shared by a whole batch."""

import pickle
import random
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch

from torchfedshard._core.used_objects import used_by

_RANDOM_STEP = re.compile(r"Random[A-Z]\w+|\w+Jitter|\w*Aug(ment|Mix)\w*|GaussianBlur|Elastic\w+")


def generator_states() -> tuple[object, ...]:
    """Return the states of the global generators, in a form that ``==`` compares."""
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes(), of_numpy, random.getstate()


def refuse_one_draw_for_all(transform: Any, read: Callable[[list[int]], Any]) -> None:
    """Raise if torchvision draws once for a batch that ``read`` puts through ``transform``."""
    if "torchvision" not in sys.modules or (step := _random_step(transform)) is None:
        return

    def state_after(rows: list[int]) -> bytes:
        with torch.random.fork_rng(devices=[]):
            if rows:
                read(rows)
            return torch.get_rng_state().numpy().tobytes()

    # A function that applies the step to each sample in turn draws more for more samples.
    if state_after([]) != state_after([0, 0]) == state_after([0, 0, 0]):
        raise ValueError(
            f"batch_transform uses torchvision's {step}, which makes one draw for the whole batch; "
            "leave it out, and pass it to TransformedDataset(dataset, transform)"
        )


def _random_step(transform: Any) -> str | None:
    for each in used_by([transform], stop=lambda _: False):
        if isinstance(each, FunctionType):  # It may build the step as it runs.
            names = each.__code__.co_names
        else:
            kinds = type(each).__mro__
            names = tuple(it.__name__ for it in kinds if it.__module__.startswith("torchvision."))
        if step := next(filter(_RANDOM_STEP.fullmatch, names), None):
            return step
    return None
