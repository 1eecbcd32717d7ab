"""Gives batches the form that torch's ``default_collate`` gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfedshard._formats.files.columns import PerSample
from torchfedshard.datasets._arrays.tree import is_text, named_columns, parts_of

RAGGED_REMEDY = "pass a collate_fn that pads them, or leave that column out with columns=[...]"
ONLY_TENSORS = frozenset([torch.Tensor])


def as_collated(batch: Any) -> Any:
    """Give a batch that was read whole exactly the types that ``default_collate`` gives."""
    if type(batch) is tuple and ONLY_TENSORS.issuperset(map(type, batch)):
        # The usual case comes first, because the checks below would add to each batch's time.
        return list(batch)
    if type(batch) is torch.Tensor or type(batch) is PerSample:
        return batch
    if type(batch) is dict:
        return {name: as_collated(part) for name, part in batch.items()}
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch)
    parts = parts_of(batch)
    if parts is None:
        return list(batch) if is_text(batch) else batch
    if isinstance(batch, Mapping):
        return {name: as_collated(part) for name, part in batch.items()}
    parts = [tuple(part) if is_text(part) else as_collated(part) for part in parts]
    return type(batch)(*parts) if hasattr(batch, "_fields") else parts


def collated(samples: Sequence[Any], remedy: str, name: str = "sample") -> Any:
    """Return what ``default_collate`` does. An error for ragged samples ends in ``remedy``."""
    try:
        return default_collate(samples)  # type: ignore[arg-type]
    except RuntimeError as error:
        if difference := _first_difference(samples, name):
            raise ValueError(
                f"the samples are ragged: {difference}, so they cannot be stacked; {remedy}"
            ) from error
        raise


def _first_difference(samples: Sequence[Any], root: str) -> str | None:
    def shapes_of(sample: Any) -> dict[str, tuple[int, ...]]:
        columns = named_columns(sample, root)
        return {name: tuple(getattr(value, "shape", ())) for name, value in columns}

    first = shapes_of(samples[0])
    for shapes in map(shapes_of, samples[1:]):
        for name in first | shapes:
            if name not in first or name not in shapes:
                return f"only some have {name}"
            if first[name] != shapes[name]:
                return f"{name} has the shapes {first[name]} and {shapes[name]} in one batch"
    return None
