"""Where a chain's random numbers come from: torch's global generator, or a batch's seed."""

import random
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchfedshard import _native


class DrawFunctions:
    """The functions that torchvision draws with, as ``csrc/bindings/torch_draws.h`` calls them.
    Without generators of their own, they use the global ones of torch and Python."""

    def __init__(
        self, generator: torch.Generator | None = None, python: random.Random | None = None
    ) -> None:
        integer = torch.empty(1, dtype=torch.int32, device="cpu")
        number = torch.empty(1, dtype=torch.float32, device="cpu")
        self.integer, self.float = integer.numpy(), number.numpy()
        self.fill_integer: Callable[..., object] = integer.random_
        self.fill_float: Callable[..., object] = number.uniform_
        if generator is not None:
            self.fill_integer = partial(integer.random_, generator=generator)
            self.fill_float = partial(number.uniform_, generator=generator)
        self._generator, self._choices = generator, (python or random).choices

    def choose(self, weights: list[Any], by_python: bool) -> int:
        if by_python:
            return self._choices(range(len(weights)), weights)[0]
        return int(torch.multinomial(torch.tensor(weights), 1, generator=self._generator))

    def exp(self, power: Any) -> Any:
        return torch.tensor([power]).exp().item()


class _GlobalDraws(threading.local):
    """Each thread draws into tensors of its own."""

    def __init__(self) -> None:
        with torch.inference_mode(False):  # Tensors made in that mode cannot be filled outside it.
            self.draws = _native.TorchDraws(DrawFunctions())


GLOBAL = _GlobalDraws()


def seeded_draws(seed: int) -> _native.Draws:
    """Return the draws after ``torch.manual_seed(seed % 2**32)`` and ``random.seed(seed)``."""
    return _native.SeededDraws(seed, _uniform_rounds_once(), _draws_after)


def _draws_after(seed: int, num_words: int) -> _native.TorchDraws:
    generator = torch.Generator().manual_seed(seed % 2**32)
    torch.empty(num_words, dtype=torch.float32).uniform_(generator=generator)
    return _native.TorchDraws(DrawFunctions(generator, random.Random(seed)))


@cache
def _uniform_rounds_once() -> bool:
    """Return whether this build of torch scales and shifts a uniform draw in one instruction."""

    def draw(low: float, high: float) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.empty(64, dtype=torch.float32).uniform_(low, high, generator=generator)

    return not np.array_equal(draw(-15, 15), draw(0, 1) * 30 - 15)


class OwnGenerator(TorchFunctionMode):
    """Makes this thread's calls of torch draw from ``generator``. Other threads are unaffected."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawing = (
            torch.rand,
            torch.randint,
            torch.randperm,
            torch.multinomial,
            torch.Tensor.uniform_,
        )
        if func in drawing:
            kwargs = {**(kwargs or {}), "generator": self._generator}
        return func(*args, **(kwargs or {}))
