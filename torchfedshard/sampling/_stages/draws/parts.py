"""The parts of a mixture, and their weights. A part is a label, or a ``ConcatDataset``'s part."""

import reprlib
from collections.abc import Mapping

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from torchfedshard._core.arguments import as_number, as_weights, plain_scalar
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.sampling._stages.draws.base import Proportions


def weights_by_label(proportions: Proportions) -> dict[object, float]:
    if not isinstance(proportions, Mapping):
        raise TypeError(
            "with balance, proportions must be a dict from label to weight, not "
            f"{reprlib.repr(proportions)}"
        )
    return {
        plain_scalar(label): as_number(weight, f"proportions[{label!r}]", minimum=0)
        for label, weight in proportions.items()
    }


def label_weights(weights: dict[object, float], labels: Array, is_local: bool) -> FloatArray:
    """Return the weight of each of ``labels``. A rank's own dataset need not have every label."""
    present = dict.fromkeys(labels.tolist())
    if not is_local and (unknown := [label for label in weights if label not in present]):
        raise ValueError(
            f"proportions has the labels {reprlib.repr(unknown)}, which no sample has; the labels "
            f"in balance are {reprlib.repr(list(present))}"
        )
    if missing := [label for label in present if label not in weights]:
        raise ValueError(
            f"proportions lacks the labels {reprlib.repr(missing)} of balance; give each label a "
            "weight, which may be 0"
        )
    return np.array([weights[label] for label in present], dtype=np.float64)


def part_offsets(dataset: object, dataset_size: int) -> IntArray:
    """Return where the parts begin and end. A wrapper of the same length keeps the indices."""
    within = datasets_within(dataset, stop=lambda each: isinstance(each, ConcatDataset | Subset))
    found = {tuple(each.cumulative_sizes) for each in within if isinstance(each, ConcatDataset)}
    if len(found) != 1 or (ends := found.pop())[-1] != dataset_size:
        raise ValueError(
            "without balance, proportions needs a ConcatDataset, and dataset is of the type "
            f"{type(dataset).__name__}; pass one, or name each sample's part with balance=labels"
        )
    return np.array([0, *ends], dtype=np.int64)


def part_weights(proportions: Proportions, offsets: IntArray, is_local: bool) -> FloatArray:
    if isinstance(proportions, Mapping):
        raise TypeError(
            "proportions is a dict, which needs balance=labels; for the parts of a ConcatDataset, "
            "pass a list"
        )
    sizes = np.diff(offsets)
    weights = as_weights(proportions, "proportions", sizes.shape, "one for each part of dataset")
    if not is_local and len(empty := np.flatnonzero((sizes == 0) & (weights > 0))):
        raise ValueError(
            f"proportions[{empty[0]}] is {weights[empty[0]]}, but that part has no samples; pass 0"
        )
    return weights
