"""Seeds the transforms of Albumentations and MONAI, which do not draw from the global generators.

Left alone, each worker would copy such a transform's generator and repeat the same draws in every
epoch, and a resumed job could not repeat the draws of an unbroken one.
"""

import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchfedshard._core.seeds import derive_key
from torchfedshard.datasets._reading.search import datasets_within

_MAX_DEPTH = 12
"""How many attributes and lists may lie between a dataset and such a transform."""
_MAX_LENGTH = 64
"""A longer list or dict is taken to hold samples."""


class OwnGenerators:
    """The transforms with generators of their own, in a dataset and in a ``collate_fn``."""

    def __init__(self, dataset: object, collate_fn: object) -> None:
        of_albumentations = _imported_classes("albumentations", "BaseCompose", "BasicTransform")
        of_monai = _imported_classes("monai.transforms", "Randomizable")
        found: list[Any] = []
        if kinds := of_albumentations + of_monai:
            seen: set[int] = set()
            for each in datasets_within(dataset, stop=lambda each: _is_pipeline(each, kinds)):
                found += _instances_within(each, kinds, seen, is_dataset=True)
            found += _instances_within(collate_fn, kinds, seen)
        # Older releases of Albumentations lack that method, and draw from the global generators.
        self._albumentations = [each for each in found if hasattr(each, "set_random_seed")]
        self._monai: list[Any] = [each for each in found if isinstance(each, of_monai)]

    def seed(self, seed: int) -> None:
        """Make their next draws follow from a batch's ``seed``."""
        if self._albumentations:
            self._seed_albumentations(seed)
        for number, transform in enumerate(self._monai):
            transform.set_random_state(seed=derive_key(seed, "monai", number) % 2**32)

    def _seed_albumentations(self, seed: int) -> None:
        key = derive_key(seed, "albumentations")
        generators = np.random.default_rng(key), random.Random(key)
        for transform in self._albumentations:
            if (own_seed := transform.seed) is None:
                # set_random_seed would give each step the same stream, so that two flips would
                # always come together. Steps that share generators draw independently.
                transform.set_random_state(*generators)
            else:
                # Pipelines that were seeded alike, as for an image and its mask, stay alike.
                transform.set_random_seed(derive_key(key, "seeded", own_seed % 2**64))
                transform.seed = own_seed


def _imported_classes(module: str, *names: str) -> tuple[type, ...]:
    """Return none if the program has not imported the library, since it then uses none of them."""
    imported = sys.modules.get(module)
    return () if imported is None else tuple(getattr(imported, name) for name in names)


def _is_pipeline(value: object, kinds: tuple[type, ...]) -> bool:
    """Return whether seeding ``value`` seeds all that it holds, unlike a MONAI dataset."""
    return isinstance(value, kinds) and not isinstance(value, Dataset)


def _instances_within(
    value: object, kinds: tuple[type, ...], seen: set[int], depth: int = 0, is_dataset: bool = False
) -> Iterator[object]:
    """Yield the outermost instances of ``kinds`` in a dataset, a callable, a list or a dict."""
    if id(value) in seen or depth > _MAX_DEPTH:
        return
    may_hold = is_dataset or callable(value) or isinstance(value, (list, tuple, dict, *kinds))
    if not may_hold or isinstance(value, type):
        return
    seen.add(id(value))
    if isinstance(value, kinds):
        yield value
    if _is_pipeline(value, kinds):
        return
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, list | tuple | dict) and len(value) <= _MAX_LENGTH:
        parts += value.values() if isinstance(value, dict) else value
    for part in parts:
        yield from _instances_within(part, kinds, seen, depth + 1)
