"""What the jobs cannot show of the encoding."""

import collections
import sys

import numpy as np
import torch

from torchfedshard.silo._encoding.codec import decode, encode


def encoded(sample):
    size, pieces = encode(sample)
    data = np.frombuffer(b"".join(map(bytes, pieces)), np.uint8)
    assert len(data) == size
    return data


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
        got = decode(encoded(value))
        if isinstance(value, torch.Tensor):
            assert got.equal(value)
        else:
            specimens.assert_same(got, value)


def test_a_decoded_sample_is_a_writable_copy():
    data = encoded((torch.zeros(2, requires_grad=True), np.zeros(2)))
    for array in decode(data):
        array += 1
    assert [array.tolist() for array in decode(data)] == [[0, 0], [0, 0]]


def test_a_named_tuple_of_an_unknown_class_keeps_its_fields_and_imports_nothing():
    pair = collections.namedtuple("Pair", ["left", "right"], module="this")
    got = decode(encoded(pair(1, 2)))
    assert (type(got).__name__, got._asdict()) == ("Pair", {"left": 1, "right": 2})
    assert "this" not in sys.modules


def test_an_image_travels_without_the_info_that_cannot(specimens):
    image = specimens.image_of("L")
    image.info = {"gamma": 2.2, "reader": object()}
    assert decode(encoded(image)).info == {"gamma": 2.2}
