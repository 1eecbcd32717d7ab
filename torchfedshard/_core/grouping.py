"""Sorts checked labels into groups, or replaces them by small codes."""

from typing import Any, NamedTuple

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.threads import thread_count


class Grouping(NamedTuple):
    """The positions of ``keys[k]`` are ``order[offsets[k]:offsets[k + 1]]``, ascending."""

    keys: Array
    offsets: IntArray
    order: IntArray

    @property
    def counts(self) -> IntArray:
        return np.diff(self.offsets)


class Encoding(NamedTuple):
    """Label ``i`` is ``keys[codes[i]]``. The codes are of ``code_type``."""

    keys: Array
    codes: Array


def code_type(num_keys: int) -> type[np.unsignedinteger[Any]]:
    """Return the narrowest type for the codes, with room for one more than there are keys."""
    return np.uint8 if num_keys < 2**8 else np.uint16 if num_keys < 2**16 else np.uint32


def group(labels: Array, num_threads: int | None = None) -> Grouping:
    threads = thread_count(num_threads)
    if labels.dtype.kind in "iu" and (dense := _native.group_dense(labels, threads)):
        return Grouping(_widened(dense[0]), dense[1], dense[2])
    keys, codes = encode(labels, threads)
    grouped_codes = _native.group_dense(codes, threads)
    assert grouped_codes is not None  # Codes have no gaps.
    return Grouping(keys, grouped_codes[1], grouped_codes[2])


def encode(labels: Array, num_threads: int | None = None) -> Encoding:
    threads = thread_count(num_threads)
    if labels.dtype.kind == "O":
        return _encode_objects(labels.tolist())
    if labels.dtype.kind == "b":
        keys, codes = encode(labels.astype(np.uint8), threads)
        return Encoding(keys.astype(np.bool_), codes)
    if labels.dtype.kind in "iu" and (dense := _native.encode_dense(labels, threads)):
        return Encoding(_widened(dense[0]), dense[1])
    rows = labels.view(np.uint8).reshape(len(labels), labels.itemsize)
    first_rows, entries = _native.number_rows(rows, threads)
    keys, code_of_entry = np.unique(labels[first_rows], return_inverse=True)
    codes = _native.gather(code_of_entry.astype(code_type(len(keys))), entries, threads)
    return Encoding(_widened(keys), codes)


def gather(values: Array, indices: IntArray) -> Array:
    """Return ``values[indices]`` for int64 values or codes. A negative index is an error."""
    return _native.gather(values, indices, thread_count())


def _widened(keys: Array) -> Array:
    """Give integer keys one type, whichever width the labels had."""
    return keys.astype(np.int64) if keys.dtype.kind in "iu" and keys.itemsize < 8 else keys


def _encode_objects(strings: list[str]) -> Encoding:
    # Python strings carry their hash, and a fixed-width copy would pad all to the longest.
    distinct = sorted(set(strings))
    code_of = {string: code for code, string in enumerate(distinct)}
    codes = np.fromiter(map(code_of.__getitem__, strings), code_type(len(distinct)), len(strings))
    keys = np.array(distinct, dtype=object)
    if max(map(len, distinct), default=0) <= 256:
        fixed_width = np.array(distinct)
        if fixed_width.tolist() == distinct:  # It drops trailing NULs.
            keys = fixed_width
    return Encoding(keys, codes)
