"""A split of a second set, in which each client has the label mix that it has in the first."""

import reprlib

import numpy as np

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import Array, FloatArray, IntArray, group_numbers, sums_by
from torchfedshard._core.cluster_index import encoding_of
from torchfedshard._core.draws import apportion, random_order, shuffled
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import Labels
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard.partition._cells import Cells
from torchfedshard.partition._partition import Partition, as_partition, cells_of
from torchfedshard.partition._schemes.dealing import classes_of, deal_classes

_MAX_SCALES = 32


def matching(
    p: Partition, labels: Labels, other_labels: Labels, *, min_size: int = 1, seed: int = 0
) -> Partition:
    """Split another set, such as the test set, so that each client's mix follows its mix in ``p``.

    The clients x labels counts of ``p`` are all multiplied by one factor, the largest for which the
    other set has enough samples of every class. The counts with the largest remainders are then
    rounded up. If a class is absent or very scarce in the other set, that factor would leave the
    clients too few samples to show a mix. A larger factor is then used, and the clients get less of
    the scarce class than their mixes ask for.

    Args:
        p: The partition to follow.
        labels: The labels of the set that ``p`` splits.
        other_labels: The labels of the set to split.
        min_size: The fewest samples that a client gets. They are of its own classes if possible.
        seed: Picks the partition.

    Returns:
        A partition of the other set. Its clients share no sample, and samples may stay unused.

    Raises:
        ValueError: The sets have no label in common, or too few samples for ``min_size``.

    Examples:
        >>> train = Partition.from_indices([range(6), range(6, 12)])
        >>> test_labels = ["a", "b"] * 4
        >>> test = matching(train, ["a"] * 4 + ["b"] * 8, test_labels)
        >>> test.counts(test_labels).tolist()
        [[2, 1], [0, 3]]
    """
    p, seed = as_partition(p, "p"), as_seed(seed)
    classes, min_size = classes_of(other_labels, "other_labels"), as_int(min_size, "min_size")
    if len(p) * min_size > len(classes.order):
        raise ValueError(
            f"min_size={min_size} for {len(p)} clients needs {len(p) * min_size} samples, but "
            f"other_labels has {len(classes.order)}; lower min_size"
        )
    cells = _common_cells(p, labels, classes.keys, seed)
    targets = _closest_targets(cells, classes.counts)
    rows = np.bincount(cells.client, targets, minlength=len(p)).astype(np.float64)
    sizes = apportion(round(_sum(rows)), rows, derive_key(seed, "matching sizes"))

    unused = classes.counts
    taken = _take_minimum(cells, min_size, unused)
    held = sums_by(cells.client, taken, len(p))
    # Clients whose own classes have run out get samples of any class.
    takers = group_numbers(min_size - held)
    fillers = shuffled(group_numbers(unused), derive_key(seed, "matching fillers"))[: len(takers)]
    unused -= np.bincount(fillers, minlength=len(unused))
    taken += _take(cells, np.maximum(targets - taken, 0), sizes - min_size, unused)

    codes = np.concatenate([np.repeat(cells.code, taken), fillers, group_numbers(unused)])
    owners = np.concatenate([np.repeat(cells.client, taken), takers, np.full(unused.sum(), -1)])
    key = derive_key(seed, "matching members")
    return deal_classes(classes, owners[group(codes).order], len(p), key)


def _common_cells(p: Partition, labels: Labels, other_keys: Array, seed: int) -> Cells:
    """Return the counts of ``p`` by the other set's classes. A random order breaks later ties."""
    keys, cells = cells_of(p, encoding_of(labels))
    code_of = {key: code for code, key in enumerate(other_keys.tolist())}
    codes = np.array([code_of.get(key, -1) for key in keys.tolist()], dtype=np.int64)[cells.code]
    kept = np.flatnonzero(codes >= 0)
    if len(kept) == 0:
        raise ValueError(
            f"the clients have the labels {reprlib.repr(keys[np.unique(cells.code)].tolist())}, "
            f"and other_labels has none of them, but {reprlib.repr(other_keys.tolist())}; "
            "name the classes alike in both"
        )
    kept = kept[random_order(len(kept), derive_key(seed, "matching ties"))]
    return Cells((len(p), len(other_keys)), cells.client[kept], codes[kept], cells.count[kept])


def _closest_targets(cells: Cells, available: IntArray) -> FloatArray:
    """Scale the counts by the factor that loses the least to scarce classes and rounding."""
    totals = sums_by(cells.code, cells.count, len(available))
    limits: Array = available[cells.code] / totals[cells.code]
    # The scales at which one more class runs out.
    scales = np.unique(available[totals > 0] / totals[totals > 0])
    scales = scales[np.unique(np.arange(_MAX_SCALES) * (len(scales) - 1) // (_MAX_SCALES - 1))]

    def targets_at(scale: float) -> FloatArray:
        return np.multiply(cells.count, np.minimum(limits, scale), dtype=np.float64)

    def error_at(scale: float) -> float:
        targets = targets_at(scale)
        fractions = targets % 1
        return _sum(cells.count * scale - targets + fractions * (1 - fractions)) / scale

    return targets_at(min(scales.tolist(), key=error_at))


def _take_minimum(cells: Cells, min_size: int, unused: IntArray) -> IntArray:
    """Give each client up to ``min_size`` samples, in the mix of its classes that have any left."""
    taken = np.zeros_like(cells.count)
    while True:
        missing = min_size - sums_by(cells.client, taken, cells.shape[0])
        weights = cells.count * ((missing[cells.client] > 0) & (unused[cells.code] > 0))
        if not weights.any():
            return taken
        totals = np.maximum(sums_by(cells.client, weights, cells.shape[0]), 1)
        taken += _take(cells, weights * (missing / totals)[cells.client], missing, unused)


def _take(cells: Cells, targets: FloatArray, sizes: IntArray, unused: IntArray) -> IntArray:
    """Round each cell's target, and subtract the result from its class in ``unused``.

    The largest remainders are rounded up, while the client is under its size and the class lasts.
    """
    demand = np.bincount(cells.code, targets, minlength=len(unused))
    targets = targets * np.minimum(unused / np.maximum(demand, 1), 1)[cells.code]
    taken = targets.astype(np.int64)
    missing = (sizes - sums_by(cells.client, taken, len(sizes))).tolist()
    left = (unused - sums_by(cells.code, taken, len(unused))).tolist()
    order = np.flatnonzero(targets > taken)
    order = order[np.argsort((taken - targets)[order], kind="stable")]
    rounded_up = []
    for client, code in zip(cells.client[order].tolist(), cells.code[order].tolist(), strict=True):
        fits = missing[client] > 0 and left[code] > 0
        missing[client] -= fits
        left[code] -= fits
        rounded_up.append(fits)
    taken[order] += np.array(rounded_up, dtype=np.bool_)
    unused[:] = left
    return taken


def _sum(values: FloatArray) -> float:
    # A running sum has one order of additions; np.sum's may change between versions.
    return float(np.cumsum(values)[-1])
