"""Stand-ins for images in a file or in a cache. A chain reads their pixels directly, and the PIL
image or the tensor is made only if a real step needs it."""

from typing import Any

from torchfedshard import _native
from torchfedshard._core.arrays import Array
from torchfedshard.images._forms import ImageForm


class Deferred:
    """Stands for an image of the form ``form``."""

    form: ImageForm
    info: dict[Any, Any]
    """The ``info`` that the image has if it is a PIL image, such as its EXIF data."""

    def run(self, chain: _native.Chain, draws: _native.Draws) -> Array | None:
        """Run a chain on the pixels. Return ``None`` if its steps leave the image as it is."""
        raise NotImplementedError

    def load(self) -> object:
        """Return the image itself."""
        raise NotImplementedError


class KeptImage(Deferred):
    """An image in a cache. ``planes`` is the cache's own memory, so every result is a copy."""

    def __init__(self, form: ImageForm, planes: Array, info: dict[Any, Any]) -> None:
        self.form, self._planes, self.info = form, planes, info

    def run(self, chain: _native.Chain, draws: _native.Draws) -> Array | None:
        return chain.run(self._planes, draws)

    def load(self) -> object:
        image = self.form.image(self._planes)
        if self.form.is_pil:
            image.info = self.info
        return image
