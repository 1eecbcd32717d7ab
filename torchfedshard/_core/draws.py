"""Keyed random orders and fair integer splits."""

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard._core.threads import thread_count


def random_order(size: int, key: int, count: int | None = None) -> IntArray:
    """Return a permutation of ``range(size)``, or only its first ``count`` entries."""
    positions = np.arange(size if count is None else count, dtype=np.int64)
    return _native.Permutation(size, key).apply(positions) if size else positions


def shuffled(values: Array, key: int) -> Array:
    return values[random_order(len(values), key)]


def shuffled_within(values: IntArray, offsets: IntArray, key: int) -> IntArray:
    """Return ``values`` with each group shuffled on its own."""
    return _native.shuffle_groups(values.copy(), offsets, key, thread_count())


def apportion(total: int, weights: FloatArray, key: int) -> IntArray:
    """Split ``total`` in proportion to ``weights``, rounding each share up or down at random."""
    # Scaling by a power of two prevents overflow, and leaves whole shares exactly whole.
    scaled = np.ldexp(weights, -np.frexp(weights.max())[1])
    return _native.apportion(total, np.ascontiguousarray(scaled), key)


def even_split(total: int, parts: int, key: int) -> IntArray:
    """Split ``total`` into ``parts`` that differ by at most one; the larger fall at random."""
    sizes = np.full(parts, total // parts, dtype=np.int64)
    sizes[random_order(parts, key, total % parts)] += 1
    return sizes


def capped_even_split(total: int, caps: IntArray, key: int) -> IntArray:
    """Like ``even_split``, with part ``i`` at most ``caps[i]``. The caps must suffice."""
    ascending = np.sort(caps)
    below = np.cumsum(ascending) - ascending
    # A part is full if even shares of what the smaller caps leave would reach its cap.
    is_full = (total - below) // np.arange(len(caps), 0, -1) >= ascending
    if is_full.all():
        return caps.copy()
    first_open = int(is_full.argmin())
    sizes = caps.copy()
    sizes[caps >= ascending[first_open]] = even_split(
        total - int(below[first_open]), len(caps) - first_open, key
    )
    return sizes
