"""Converts PIL images to plain bytes and back, with only the metadata needed to show them."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

from torchfedshard._core.arrays import Array
from torchfedshard.silo._encoding.raw import PIECE_BYTES, Piece

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EMPTY_SIDE = 2**16
_COLOUR_INFO = ("transparency", "icc_profile", "srgb", "gamma", "chromaticity")
_ORIENTATION = 0x0112


def pixel_bytes(mode: str, width: int, height: int) -> int:
    # PIL allocates for each row and column, also of an image without pixels.
    if width * height == 0 and max(width, height) > _LONGEST_EMPTY_SIDE:
        raise ValueError(f"an image without pixels cannot be {width} x {height}")
    return (width * _bits_per_pixel(mode) + 7) // 8 * height


def pixels_of(image: "Image") -> Iterator[Piece]:
    """Yield ``image.tobytes()`` in strips."""
    width, height = image.size
    size = pixel_bytes(image.mode, width, height)
    if size <= PIECE_BYTES:
        yield image.tobytes()
        return
    step = max(1, PIECE_BYTES // (size // height))
    for top in range(0, height, step):
        yield image.crop((0, top, width, min(top + step, height))).tobytes()


def palette_of(image: "Image") -> tuple[str, bytes] | None:
    if image.palette is None:
        return None
    mode = image.palette.mode
    return mode, bytes(image.getpalette(mode) or ())


def display_info(image: "Image") -> dict[str, object]:
    """Return the part of ``info`` that says how the pixels look. The rest can name a person."""
    info = {key: image.info[key] for key in _COLOUR_INFO if key in image.info}
    # A PNG's text fields may use these keys too, so strings are left out.
    info = {
        key: item for key, item in info.items() if isinstance(item, int | float | bytes | tuple)
    }
    with suppress(Exception):  # PIL refuses damaged EXIF data in many ways, but reads the pixels.
        if (orientation := image.getexif().get(_ORIENTATION, 1)) in range(2, 9):
            exif = _pil().Exif()
            exif[_ORIENTATION] = int(orientation)
            info["exif"] = exif.tobytes()
    return info


def image_from(
    mode: str,
    size: tuple[int, int],
    pixels: Array,
    palette: tuple[str, bytes] | None,
    info: Mapping[str, object],
) -> object:
    image = _pil().frombytes(mode, size, pixels.tobytes())
    if palette is not None:
        image.putpalette(palette[1], palette[0])
    image.info = dict(info)
    return image


@functools.cache
def _bits_per_pixel(mode: str) -> int:
    return len(_pil().new(mode, (8, 1)).tobytes())


def _pil() -> ModuleType:
    try:
        return importlib.import_module("PIL.Image")
    except ImportError as error:
        raise ImportError(
            "reading an image that arrived needs PIL: `pip install pillow`"
        ) from error
