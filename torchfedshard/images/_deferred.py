"""Images that a chain can read where they lie, so that they are made only for a real step."""

from typing import Any

from torchfedshard import _native
from torchfedshard._core.arrays import Array
from torchfedshard.images._forms import Form


class Deferred:
    """Stands for an image of the form ``form``."""

    form: Form
    info: dict[Any, Any]
    """That of a PIL image."""

    def run(self, chain: _native.Chain, draws: _native.Draws) -> Array:
        """Return what the chain makes of the image, or raise ``NotNativeError``."""
        raise NotImplementedError

    def load(self) -> object:
        """Return the image itself."""
        raise NotImplementedError


class KeptImage(Deferred):
    """An image whose planes of bytes a cache has kept. They are never handed out."""

    def __init__(self, form: Form, planes: Array, info: dict[Any, Any]) -> None:
        self.form, self._planes, self.info = form, planes, info

    def run(self, chain: _native.Chain, draws: _native.Draws) -> Array:
        return chain.run(self._planes, draws)

    def load(self) -> object:
        image = self.form.image(self._planes)
        if self.form.is_pil:
            image.info = self.info
        return image
