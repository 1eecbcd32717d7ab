"""Reads a samples x labels table of 0 and 1, from any container, into a sparse form."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfedshard._core.arguments import as_flag
from torchfedshard._core.arrays import Array, IntArray, offsets_of, to_numpy
from torchfedshard._core.cluster_index import encoding_of
from torchfedshard._core.grouping import Encoding, code_type
from torchfedshard._core.labels import Labels, loaded

_EXPECTED = "labels must be a samples x labels table of 0 and 1"
_FOR_LISTS = "for lists of label numbers, build it with scikit-learn's MultiLabelBinarizer"


@dataclass(frozen=True, eq=False)
class MultiHot:
    """Sample ``i`` has the labels ``columns[offsets[i]:offsets[i + 1]]``."""

    num_labels: int
    offsets: IntArray
    columns: Array

    @property
    def sizes(self) -> IntArray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1


def as_labels_or_table(labels: Labels, multilabel: bool) -> Encoding | MultiHot:
    return as_multi_hot(labels) if as_flag(multilabel, "multilabel") else encoding_of(labels)


def as_multi_hot(labels: object) -> MultiHot:
    is_sparse = hasattr(labels, "tocsr")
    table: Any = labels if is_sparse else _as_dense(loaded(labels, "labels"))
    if table.shape[:1] == (0,):
        raise ValueError("labels is empty; pass a row for each sample")
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(
            f"{_EXPECTED}, not of shape {table.shape}; for one label per sample, use dirichlet, "
            "and leave out multilabel=True"
        )
    if is_sparse:
        table = table.tocsr(copy=True)
        table.sum_duplicates()
        table.eliminate_zeros()
    # Compared first, because nonzero() alone would take None for 0.
    rows, columns = (table != 0).nonzero()
    values = table.data if is_sparse else table[rows, columns]
    if len(wrong := np.flatnonzero(values != 1)):
        raise ValueError(
            f"{_EXPECTED}, but row {rows[wrong[0]]} has {reprlib.repr(values.item(wrong[0]))}; "
            f"for scores, or -1 and 1, pass labels > 0, and {_FOR_LISTS}"
        )
    num_samples, num_labels = table.shape
    offsets = offsets_of(np.bincount(rows, minlength=num_samples))
    return MultiHot(num_labels, offsets, columns.astype(code_type(num_labels)))


def _as_dense(labels: object) -> Array:
    if hasattr(labels, "__array__"):
        labels = np.asarray(labels)
        if labels.dtype.kind == "O":  # A column of arrays, or a table of mixed types.
            labels = labels.tolist()
    if isinstance(labels, list | tuple):
        try:
            labels = np.array([to_numpy(row) for row in labels])
        except ValueError:
            raise ValueError(f"{_EXPECTED}, but its rows differ in length; {_FOR_LISTS}") from None
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "biufO":
        raise TypeError(f"{_EXPECTED}, not {reprlib.repr(labels)}")
    return labels
