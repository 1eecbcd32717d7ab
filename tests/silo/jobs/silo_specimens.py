"""A value of every kind that can travel, and a strict comparison.

The stores in tests/stored hold these, so add values but never change one.
"""

import collections
import datetime
import decimal

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

Point = collections.namedtuple("Point", ["x", "y"])

TORCH_DTYPES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2"
)
NUMPY_DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 >i4 >f8 S3 U3 M8[ms] m8[s]"
IMAGE_MODES = "1 L LA P PA RGB RGBA CMYK YCbCr LAB HSV I I;16 I;16B F"


def image_of(mode, size=(5, 3)):
    length = len(Image.new(mode, size).tobytes())
    image = Image.frombytes(mode, size, (np.arange(length) * 7 % 61).astype(np.uint8).tobytes())
    if mode in ("P", "PA"):
        image.putpalette(bytes(range(200, 17, -1)))
    return image


def specimens():
    grid = np.arange(6).reshape(2, 3)
    translucent = image_of("P")
    translucent.putpalette(bytes(range(244)), "RGBA")
    annotated = image_of("P")
    annotated.info = {"transparency": 7, "dpi": (72.0, 72.0), "icc_profile": b"\0\1"}
    fields = np.dtype([("a", "i1"), ("b", "<f4", (2,)), ("c", [("d", "S2")])], align=True)
    structured = np.zeros(2, fields)
    structured["b"] = [[1, 2], [3, 4]]
    return {
        **{f"tensor {n}": torch.tensor(grid).to(getattr(torch, n)) for n in TORCH_DTYPES.split()},
        **{f"array {name}": grid.astype(name) for name in NUMPY_DTYPES.split()},
        **{f"scalar {name}": grid.astype(name)[1, 1] for name in NUMPY_DTYPES.split()},
        **{f"image {mode}": image_of(mode) for mode in IMAGE_MODES.split()},
        "image with an RGBA palette": translucent,
        "image with info": annotated,
        "empty image": Image.new("RGB", (0, 4)),
        "0-d": (torch.tensor(1.5, dtype=torch.bfloat16), torch.tensor(True), np.array(3)),
        "no elements": (torch.empty(0, 3), torch.empty(2, 0, dtype=torch.int16), np.empty((0, 2))),
        "strided": (torch.tensor(grid).T, torch.tensor(grid)[:1, 1], grid.T, grid[::-1, ::2]),
        "expanded": (torch.tensor([7]).expand(3), np.broadcast_to(np.int16(7), (2, 2))),
        "conjugate": (torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag),
        "structured": (structured, structured[1]),
        "ragged array": np.array([np.arange(2), np.arange(3), None], dtype=object),
        "numbers": [0, -1, 2**80, True, 1.0, -0.0, 0.1, float("inf"), float("nan"), 1 - 2j, None],
        "text": ["", "list", 'a"\0\n', "naïve 😀", "\ud83d\ude00"],
        "binary": [b"", b"\0\xff", bytearray(b"ab")],
        "empty containers": [(), [], {}],
        "nested": {"b": [(1, [2, {"c": torch.ones(1)}])], 3: None, (1, "a"): b"x", None: []},
        "ordered": collections.OrderedDict(z=1, a=torch.Size([2, 3])),
        "named tuple": Point(torch.ones(2), Point(1, "y")),
        "times": [
            datetime.date(2024, 2, 29),
            datetime.time(1, 2, 3, 4),
            datetime.datetime(2024, 2, 29, 1, 2, tzinfo=datetime.timezone.utc),
            datetime.timedelta(-1, 2, 3),
            decimal.Decimal("1.10"),
        ],
        "torchvision": [
            tv_tensors.Image(torch.ones(3, 2, 2)),
            tv_tensors.Mask(torch.ones(2, 2, dtype=torch.uint8)),
            tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9)),
        ],
    }


def assert_same(got, wanted):
    if isinstance(wanted, Image.Image):
        assert (got.mode, got.size) == (wanted.mode, wanted.size)
        # What a JPEG says of its own file does not travel.
        # What an image says of its file does not travel.
        assert got.info.items() <= wanted.info.items()
        assert all(key in got.info for key in wanted.info.keys() & {"transparency", "icc_profile"})
        assert got.tobytes() == wanted.tobytes()
        assert got.getpalette("RGBA") == wanted.getpalette("RGBA")
        return
    assert type(got) is type(wanted), (got, wanted)
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.shape, vars(got)) == (wanted.dtype, wanted.shape, vars(wanted))
        if wanted.numel() > 1000:
            assert got.equal(wanted)
        else:  # This also compares NaN, and the sign of zero.
            assert repr(got.tolist()) == repr(wanted.tolist())
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype.descr, got.shape) == (wanted.dtype.descr, wanted.shape)
        if wanted.dtype == object:
            assert_same(got.tolist(), wanted.tolist())
        else:
            assert np.array_equal(got, wanted)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert repr(got) == repr(wanted)
