"""The clients x labels table of ``--counts``."""

from pathlib import Path

import numpy as np

from torchfedshard._core.arrays import Array
from torchfedshard._core.cluster_index import ClusterIndex
from torchfedshard._formats.labels.arrays import map_npy
from torchfedshard._formats.labels.columns import listed
from torchfedshard._formats.labels.rows import row_error
from torchfedshard._formats.labels.table import read_cells
from torchfedshard._formats.labels.values import is_number


def read_counts(path: Path, header: bool | None, labels: Array) -> Array:
    """A header that names the labels picks their columns. Otherwise columns are sorted labels."""
    if path.suffix.lower() == ".npy":
        table = np.array(map_npy(path))
        if table.ndim != 2:
            raise ValueError(f"--counts {path} has the shape {table.shape}, not clients x labels")
        return table
    names, rows = read_cells(path, header)
    keys = list(map(str, ClusterIndex(labels).keys.tolist()))
    if names and [name for name in names if name] == list(map(str, range(len(keys)))):
        keys = [name for name in names if name]  # pandas numbered them, whatever the labels are.
    if names and set(keys) <= set(names):
        columns = list(map(names.index, keys))
    elif names and (lacking := [key for key in keys if key not in names]) != keys:
        raise ValueError(f"--counts {path} names some labels, but not {listed(lacking)}; add those")
    else:
        columns = [n for n, name in enumerate(names or rows[0][1]) if name or not names]
    for line, cells in rows:
        if odd := [cells[n] for n in columns if not is_number(cells[n])]:
            raise row_error(path, line, f"--counts needs numbers such as 1234.5, not {odd[0]!r}")
    return np.array([[float(cells[n]) for n in columns] for _, cells in rows])
