"""Splits that follow a column of the data: an id, or a continuous value."""

import math
import reprlib
from numbers import Real

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_int, as_number, plain_scalar
from torchfedshard._core.arrays import Array, FloatArray, IntArray, group_numbers
from torchfedshard._core.draws import even_split, random_order
from torchfedshard._core.grouping import group
from torchfedshard._core.labels import Labels, as_column
from torchfedshard._core.seeds import as_seed, derive_key
from torchfedshard.partition._partition import Partition, from_flat
from torchfedshard.partition._schemes.dealing import as_num_clients, classes_of, from_order

_SORTED_AT_ONCE = 2**16


def by_id(ids: Labels, num_clients: int | None = None) -> Partition:
    """Keep the samples of each id (a writer, a hospital, a device) together.

    Args:
        ids: One id per sample.
        num_clients: By default, one client for each sorted distinct id. Otherwise whole ids are
            packed, largest first, into this many clients of balanced size.

    Returns:
        A partition that has every sample once.

    Raises:
        ValueError: There are fewer distinct ids than ``num_clients``, or a sample has no id.

    Examples:
        >>> [members.tolist() for members in by_id(["bo", "al", "bo"])]
        [[1], [0, 2]]
    """
    by_owner = classes_of(ids, "ids")
    if num_clients is None:
        return from_flat(by_owner.order, by_owner.offsets)
    num_clients = as_int(num_clients, "num_clients", minimum=1)
    if num_clients > len(by_owner.keys):
        raise ValueError(
            f"num_clients={num_clients} exceeds the {len(by_owner.keys)} distinct ids, and an id "
            "is never split; lower num_clients"
        )
    clients = _native.pack_by_size(by_owner.counts, num_clients)
    return from_order(by_owner.order, np.repeat(clients, by_owner.counts), num_clients)


def by_value(
    values: Labels, num_clients: int, *, strictness: float = 1.0, seed: int = 0
) -> Partition:
    """Cut the samples into equal runs by a continuous value, such as age or a regression target.

    Samples are sorted by ``strictness * zscore(value) + (1 - strictness) * normal noise``, and ties
    are broken at random. So ``strictness=1`` gives disjoint ranges, and 0 a random split.

    Args:
        values: One number per sample.
        num_clients: How many clients.
        strictness: From 0 to 1.
        seed: Picks the partition.

    Returns:
        A partition that has every sample once. Client 0 has the lowest values.

    Raises:
        ValueError: A value is not a finite number, or there are more clients than samples.

    Examples:
        >>> [members.tolist() for members in by_value([0.9, 0.1, 0.5, 0.2], 2)]
        [[1, 3], [0, 2]]
    """
    scores, seed = _as_numbers(values), as_seed(seed)
    num_clients = as_num_clients(num_clients, len(scores))
    strictness = as_number(strictness, "strictness", minimum=0, maximum=1)
    if strictness < 1:
        noise = _native.normals(len(scores), derive_key(seed, "by_value noise"))
        scores = strictness * _zscores(scores) + (1 - strictness) * noise
    order = random_order(len(scores), derive_key(seed, "by_value ties"))
    order = order[_stable_order(scores[order])]
    sizes = even_split(len(order), num_clients, derive_key(seed, "by_value sizes"))
    return from_order(order, group_numbers(sizes), num_clients)


def _as_numbers(values: object) -> Array:
    column = as_column(values, "values")
    if column.dtype.kind == "O":
        items = [plain_scalar(item) for item in column]
        for row, item in enumerate(items):
            if not isinstance(item, Real):
                raise ValueError(f"values has {reprlib.repr(item)} at row {row}, not a number")
        column = np.array(items)
    if column.dtype.kind not in "biuf":
        raise TypeError(f"values must be numbers, not {column.dtype}; for categories, use by_id")
    finite = np.isfinite(column)
    if not finite.all():
        row = int(finite.argmin())
        raise ValueError(f"values has {column[row]} at row {row}; fix or remove that sample")
    return column


def _stable_order(values: Array) -> IntArray:
    """Return the stable argsort of values in random order. Ctrl-C cannot stop one large sort."""
    pivots = np.unique(values[::_SORTED_AT_ONCE])
    blocks = np.array_split(values, len(values) // _SORTED_AT_ONCE + 1)
    by_range = group(np.concatenate([np.searchsorted(pivots, block) for block in blocks]))
    ranges = np.split(by_range.order, by_range.offsets[1:-1])
    return np.concatenate([rows[np.argsort(values[rows], kind="stable")] for rows in ranges])


def _zscores(values: Array) -> FloatArray:
    scaled: FloatArray = values.astype(np.float64)
    scaled /= np.abs(scaled).max() or 1.0  # Squares must not overflow.
    # Running sums have one order of additions; np.mean's may change between versions.
    scaled -= np.cumsum(scaled)[-1] / len(scaled)
    return scaled / (math.sqrt(np.cumsum(scaled * scaled)[-1] / len(scaled)) or 1.0)
