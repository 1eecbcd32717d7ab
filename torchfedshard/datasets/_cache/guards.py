"""Refuses datasets whose samples must not be kept, since a later read should give another one."""

import random

import numpy as np
import torch

from torchfedshard.datasets._audited import AuditedDataset
from torchfedshard.datasets._reading.search import datasets_within

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator


def refuse_uncacheable(dataset: object) -> None:
    for each in datasets_within(dataset):
        if isinstance(each, AuditedDataset):
            raise ValueError(
                "cache_bytes is given, but dataset is audited, and a read from the cache would not "
                "be counted; wrap the TransformedDataset in AuditedDataset instead"
            )
        if hasattr(type(each), "set_epoch"):
            raise ValueError(
                f"cache_bytes is given, but {type(each).__name__} has set_epoch, so its samples "
                "may change with the epoch; leave cache_bytes out"
            )


def may_draw_unseen(dataset: object) -> bool:
    """Return whether the dataset holds a generator, or a transform that may have one of its own."""
    return any(
        isinstance(value, _GENERATORS) or (name in ("transform", "transforms") and callable(value))
        for each in datasets_within(dataset)
        for name, value in getattr(each, "__dict__", {}).items()
    )


def random_error(index: int) -> ValueError:
    return ValueError(
        f"cache_bytes is given, but dataset draws random numbers for sample {index}, and the cache "
        "would keep one draw forever; move the random steps into the transform of "
        "TransformedDataset"
    )
