"""Reads image files as ``Image.open(...).convert("RGB")`` does, but only the part needed."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import Array
from torchfedshard._native import NotNativeError, Step
from torchfedshard.images._deferred import Deferred
from torchfedshard.images._draws import seeded_draws
from torchfedshard.images._forms import ImageForm


class ImageFile(Deferred):
    """An image file in memory. Pillow reads its header, so Pillow's checks and limits hold."""

    def __init__(self, content: bytes, name: str | None) -> None:
        from PIL import Image

        self.form, self._name = ImageForm.pil("RGB"), name
        with _naming(name):
            self._opened = Image.open(io.BytesIO(content))
        self.info = self._opened.info
        self.jpeg = _native.Jpeg.scan(content) if decodes_natively() else None
        """The file, if a chain can decode it, or ``None`` if Pillow must."""
        self.num_bytes = len(content) if self.jpeg else 3 * self._opened.width * self._opened.height
        """The size of a JPEG that a chain decodes, or else of the decoded image."""

    @classmethod
    def at(cls, path: str | PurePath) -> "ImageFile":
        with open(path, "rb", buffering=0) as file:
            return cls(file.read(), os.fsdecode(path))

    def run(self, chain: _native.Chain, draws: _native.Draws) -> Array | None:
        if self.jpeg is None:
            raise NotNativeError("Pillow must decode the file")
        return chain.run_on_jpeg(self.jpeg, draws)

    def load(self) -> Any:
        with _naming(self._name):
            return self._opened.convert("RGB")


def as_file(value: object) -> ImageFile | None:
    """Open a path, the bytes of a file, or a row of Hugging Face's image column, which has both."""
    name = None
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        name, value = value["path"], value["bytes"] or value["path"]
    if isinstance(value, str | PurePath):
        return ImageFile.at(value)
    return ImageFile(bytes(value), name) if isinstance(value, bytes | bytearray) else None


@contextmanager
def _naming(name: str | None) -> Iterator[None]:
    """Add the file's name to Pillow's error, which keeps its type."""
    try:
        yield
    except Exception as error:
        if name is not None:
            error.args = (f"{name}: {str(error).partition(' <_io.BytesIO')[0]}",)
        raise


def decoder_note() -> str:
    """Say which decoder reads JPEG files, and how to get the faster one."""
    version = _native.Jpeg.decoder_version()
    if decodes_natively():
        return f"libjpeg-turbo {version} decodes only the crop"
    if version is None:
        return (
            "Pillow decodes; for a faster decoder, install libjpeg-dev and reinstall torchfedshard"
        )
    return f"Pillow decodes, since libjpeg-turbo {version} gives other pixels"


@cache
def decodes_natively() -> bool:
    """Return whether the extension has libjpeg-turbo, and it decodes the same pixels as Pillow."""
    from PIL import Image, features

    if _native.Jpeg.decoder_version() is None or not features.check_codec("jpg"):
        return False
    noise = (_native.uniforms(3 * 64 * 96, 0) * 256).astype(np.uint8).reshape(3, 64, 96)
    table = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
    chain = _native.Chain(Step.center_crop((20, 30), 0), [], table, [(0, 1)] * 3, False, True)
    form = ImageForm.pil("RGB")
    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        file = io.BytesIO()
        form.image(noise).save(file, "JPEG", subsampling=subsampling)
        real = form.planes(Image.open(file).crop((33, 22, 63, 42)))
        jpeg = _native.Jpeg.scan(file.getvalue())
        ours = None if jpeg is None else chain.run_on_jpeg(jpeg, seeded_draws(0))
        if ours is None or not np.array_equal(ours, real):
            return False
    return True
