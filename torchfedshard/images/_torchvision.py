"""Recognises torchvision's steps. A program that has any has imported it, so this does not."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import torch

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"

Transform = Callable[[Any], Any]
"""A step, or a whole transform. It may take and return anything."""


class TransformHolder:
    """The base of what ``fuse`` returns. It is a sequence whose only step is ``__wrapped__``."""

    __wrapped__: Callable[..., Any]


class StepList:
    """Calls some steps one after another, like a ``Compose`` that needs no torchvision."""

    def __init__(self, transforms: list[Transform]) -> None:
        self.transforms = transforms

    def __call__(self, image: object) -> object:
        return reduce(lambda result, step: step(result), self.transforms, image)


def is_one_of(step: object, *names: str) -> bool:
    """Return whether the step's class is exactly one of these, in either version."""
    modules = sys.modules.get(V1), sys.modules.get(V2)
    return any(type(step) is getattr(module, name, None) for module in modules for name in names)


def is_v2(step: object) -> bool:
    return isinstance(step, getattr(sys.modules.get(V2), "Transform", ()))


def has_hook(step: object) -> bool:
    """Return whether calling the step also runs code that its class does not have."""
    return any(map(vars(step).get, ("forward", "_forward_hooks", "_forward_pre_hooks")))


def is_sequence(step: object) -> bool:
    """Return whether this always runs all its steps, in their order."""
    if type(step) is torch.nn.Sequential or isinstance(step, TransformHolder | StepList):
        return True
    return is_one_of(step, "Compose")


def is_choice(step: object) -> bool:
    """Return whether this draws which of its steps run, or in which order."""
    return is_one_of(step, "RandomApply", "RandomChoice", "RandomOrder")


def parts_of(container: Any) -> Iterable[Transform]:
    """Return the steps that a sequence or a choice holds."""
    if isinstance(container, TransformHolder):
        return [container.__wrapped__]
    parts: Iterable[Transform] = getattr(container, "transforms", container)
    return parts


def flattened(transforms: Iterable[Transform]) -> Iterator[Transform]:
    """Yield the steps in the order in which they run, with each sequence replaced by its steps."""
    for transform in transforms:
        if is_sequence(transform) and not has_hook(transform):
            yield from flattened(parts_of(transform))
        else:
            yield transform


def private(step: object, name: str) -> Any:
    """Return a setting that torchvision keeps under an underscore. Every step is compared with the
    real one before it is used, so a release that changes such a setting costs only speed."""
    return getattr(step, f"_{name}")


def name_of(step: object) -> str:
    return str(getattr(step, "__name__", type(step).__name__))
