"""Checks that the ranks number their classes alike, since an arrival keeps its sender's number."""

from collections.abc import Mapping
from contextlib import suppress
from typing import cast

import numpy as np
from torch.utils.data import Dataset, Subset

from torchfedshard._core.arrays import Array
from torchfedshard._core.types import MapDataset
from torchfedshard.datasets._labels_of import labels_of
from torchfedshard.datasets._reading.search import datasets_within
from torchfedshard.silo._dataset import ExchangedDataset, source_of
from torchfedshard.silo._digests import digest_of

_NumberedClass = tuple[str | None, str, str]
"""A label column, a class's number, and a digest of the class's name. JSON makes it a list."""


class Classes:
    """The numbered classes within a dataset: ``class_to_idx``, or a Hugging Face ``ClassLabel``."""

    def __init__(self, dataset: MapDataset[object]) -> None:
        self._dataset, self._numberings = dataset, _numberings_within(dataset)

    def announcement(self, private: Array) -> list[_NumberedClass]:
        """Return the classes to tell the other ranks of: those that are not wholly private."""
        rows = []
        for column in dict.fromkeys(column for column, _ in self._numberings):
            pairs = [pair for each, pairs in self._numberings if each == column for pair in pairs]
            if private.any():
                with suppress(TypeError, ValueError):  # The samples have no evident label.
                    whole = cast(Dataset[object], self._dataset)
                    rest = Subset(whole, np.flatnonzero(~private).tolist())
                    free = set(map(str, labels_of(rest, column).ravel().tolist()))
                    pairs = [(number, name) for number, name in pairs if number in free]
            rows += [(column, number, digest_of(name)) for number, name in dict.fromkeys(pairs)]
        return rows

    def check(self, announcements: list[list[_NumberedClass]]) -> None:
        """Raise if another rank uses one of this rank's class names or numbers differently."""
        own = [(column, *pair) for column, pairs in self._numberings for pair in pairs]
        known = {(column, number, digest_of(name)) for column, number, name in own}
        by_name = {(column, digest_of(name)): (number, name) for column, number, name in own}
        by_number = {(column, number): name for column, number, name in own}
        for rank, rows in enumerate(announcements):
            unknown = [row for row in rows if tuple(row) not in known]
            conflicts = [
                "the class {1!r} is number {0} here, but {2}".format(*by_name[column, name], number)
                for column, number, name in unknown
                if (column, name) in by_name
            ] + [
                f"number {number} is the class {by_number[column, number]!r} here, but another "
                "class"
                for column, number, _ in unknown
                if (column, number) in by_number
            ]
            if conflicts:
                raise ValueError(
                    f"{conflicts[0]} on rank {rank}, so arrivals would be mislabelled; give every "
                    "silo the same class_to_idx (or ClassLabel names). If a target_transform maps "
                    "to common numbers, set dataset.class_to_idx to those"
                )


def _numberings_within(
    dataset: MapDataset[object],
) -> list[tuple[str | None, list[tuple[str, str]]]]:
    """Return each column's numbers and names. A dataset's only label has the column ``None``."""
    found: list[tuple[str | None, list[tuple[str, str]]]] = []
    for each in list(datasets_within(dataset)):  # A lookup on a proxy can create new attributes.
        if isinstance(each, ExchangedDataset):
            found += _numberings_within(source_of(each))
        elif isinstance(class_to_idx := getattr(each, "class_to_idx", None), Mapping):
            found.append(
                (None, [(str(number), str(name)) for name, number in class_to_idx.items()])
            )
        elif isinstance(features := getattr(each, "features", None), Mapping):
            labels = {
                key: label.names for key, label in features.items() if hasattr(label, "names")
            }
            for column, names in labels.items():
                pairs = [(str(number), name) for number, name in enumerate(names)]
                found.append((column if len(labels) > 1 else None, pairs))
    return found
