"""What the jobs cannot show of the encoding and its checksum."""

import collections
import sys
import zlib

import numpy as np
import pytest
import torch

from torchfedshard import _native
from torchfedshard.silo._checksum import crc32
from torchfedshard.silo._encoding.codec import decode, encode


def record_of(sample):
    return np.frombuffer(b"".join(map(bytes, encode(sample))), np.uint8)


@pytest.mark.parametrize("level", range(_native.best_simd_level() + 1))
def test_the_checksum_is_zlibs(level):
    rng = np.random.default_rng(0)
    data = rng.integers(256, size=200_000, dtype=np.uint8)
    sizes = [0, 1, 2**15 - 1, 2**15, 38_399, 38_400, 38_401, *rng.integers(199_000, size=100)]
    _native.set_simd_level(level)
    try:
        for size in sizes:
            message, value = data[size % 64 :][:size], int(rng.integers(2**32))
            assert crc32(message, value) == zlib.crc32(message, value)
    finally:
        _native.set_simd_level(_native.best_simd_level())


def test_the_kernel_refuses_what_it_cannot_fold():
    for message in (np.zeros(9599, np.uint8), np.zeros(40_000, np.uint8)[::2], np.zeros(10**4)):
        with pytest.raises((ValueError, TypeError)):
            _native.fold_crc32(message, 0)


def test_values_of_many_pieces(specimens):
    grid = np.arange(360_000).reshape(3, 400, 300)
    values = [
        grid.T,
        grid[:, ::-1],
        torch.tensor(grid).bfloat16().permute(0, 2, 1),
        np.array("a" * 10**5),
    ]
    values += [specimens.image_of(mode, (1501, 1500)) for mode in ("1", "P")]
    for value in values:
        got = decode(record_of(value))
        if isinstance(value, torch.Tensor):
            assert got.equal(value)
        else:
            specimens.assert_same(got, value)


def test_a_decoded_sample_is_a_writable_copy():
    record = record_of((torch.zeros(2, requires_grad=True), np.zeros(2)))
    for array in decode(record):
        array += 1
    assert [array.tolist() for array in decode(record)] == [[0, 0], [0, 0]]


def test_a_named_tuple_of_an_unknown_class_keeps_its_fields_and_imports_nothing():
    pair = collections.namedtuple("Pair", ["left", "right"], module="this")
    got = decode(record_of(pair(1, 2)))
    assert (type(got).__name__, got._asdict()) == ("Pair", {"left": 1, "right": 2})
    assert "this" not in sys.modules


def test_an_image_travels_without_the_info_that_cannot(specimens):
    image = specimens.image_of("L")
    image.info = {"gamma": 2.2, "reader": object()}
    assert decode(record_of(image)).info == {"gamma": 2.2}
