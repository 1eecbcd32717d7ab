"""Digests, by which ranks and stores compare things without holding or sending them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.ids import digest_of_ids
from torchfedshard._core.wrappers import datasets_within


def digest_of(value: Any, *tables: Array) -> str:
    """Hash a JSON value and tables of integers. Stores keep digests, so the method is fixed."""
    digest = hashlib.sha256(json.dumps([value, [table.shape for table in tables]]).encode())
    for table in tables:
        digest.update(np.ascontiguousarray(table, "<i8").reshape(-1).data)
    return digest.hexdigest()[:32]


def digest_of_own_ids(ids: Any, num_samples: int) -> str | None:
    try:
        return None if ids is None else digest_of_ids(ids, num_samples)
    except (TypeError, ValueError) as error:  # Its text may quote an id, and would reach all ranks.
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            "ids must be a list or array of integers, strings or paths, all of one kind, with one "
            f"for each of the {num_samples} samples that this rank had before any exchange"
        ) from error


def digests_of_classes(dataset: Any) -> list[str]:
    """Return a digest for each way in which the datasets within ``dataset`` number classes."""
    numberings = []
    for each in list(datasets_within(dataset)):  # A lookup on a proxy can create new attributes.
        if isinstance(class_to_idx := getattr(each, "class_to_idx", None), Mapping):
            numberings.append([(str(name), str(number)) for name, number in class_to_idx.items()])
        elif isinstance(features := getattr(each, "features", None), Mapping):  # Hugging Face
            labels = [feature.names for feature in features.values() if hasattr(feature, "names")]
            numberings += [[(name, str(at)) for at, name in enumerate(names)] for names in labels]
    return sorted({digest_of(sorted(pairs)) for pairs in numberings})
