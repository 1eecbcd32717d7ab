"""Chooses by their features which members of a cluster leave, and deals them to the receivers."""

import numpy as np
from threadpoolctl import threadpool_limits

from torchfedshard._core.arrays import Array, IntArray, concatenated_ranges, group_numbers, to_numpy
from torchfedshard._core.grouping import group
from torchfedshard._core.seeds import derive_key
from torchfedshard.exchange._holdings import Holdings


def as_features(features: object, size: int | None, at_least: int = 0) -> Array:
    """Return an array with one entry of any shape for each sample. A mapped file is not read.

    ``size`` is unknown for an exchange that an earlier release pickled.
    """
    expected = "features must be an array or tensor with one row of numbers for each sample"
    try:
        array = np.asarray(to_numpy(features))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}; this {type(features).__name__} is not: {error}") from error
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise TypeError(f"{expected}, not a {type(features).__name__} of {array.dtype}")
    size = max(len(array), at_least) if size is None else size
    if len(array) != size or 0 in array.shape[1:]:
        raise ValueError(f"{expected}: its shape is {array.shape}, and clusters has {size}")
    return array


def move_of_each_member(
    holdings: Holdings, moves: IntArray, features: Array, reserved: IntArray, seed: int
) -> Array:
    """Return the row of ``moves`` that takes each client's members in turn, or ``len(moves)``.

    The members at the positions ``reserved`` stay. A client's result depends on no other client.
    """
    from torchfedshard.exchange._medoids import medoids  # It imports SciPy.

    partition, width = holdings.partition, holdings.num_clusters + 1
    member_cells = group_numbers(partition.sizes) * width + holdings.movable_codes
    member_cells[reserved] = -1
    move_cells = moves[:, 0] * width + moves[:, 2]
    cells = np.unique(move_cells)
    result = np.full(len(member_cells), len(moves), dtype=np.uint32)
    # The matrices are small, and NumPy's and SciPy's pools of threads would compete for the cores.
    with threadpool_limits(1, "blas"):
        for cell, members, rows in zip(
            cells.tolist(), _where(member_cells, cells), _where(move_cells, cells), strict=True
        ):
            counts = moves[rows, 3]
            key = derive_key(seed, "medoids", *divmod(cell, width))
            chosen = medoids(features, partition.indices[members], int(counts.sum()), key)
            # Medoids that are listed together are alike, so receivers take turns along the list.
            turns = (concatenated_ranges(0 * counts, counts) + 0.5) / np.repeat(counts, counts)
            result[members[chosen]] = np.repeat(rows, counts)[np.argsort(turns, kind="stable")]
    return result


def _where(values: IntArray, wanted: IntArray) -> list[IntArray]:
    """Return the ascending positions of each wanted value, all of which occur."""
    keys, offsets, order = group(values)
    return [order[offsets[at] : offsets[at + 1]] for at in np.searchsorted(keys, wanted)]
