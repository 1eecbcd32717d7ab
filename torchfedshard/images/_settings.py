"""The settings of known steps: as a key for what is built from them, and watched for changes."""

from collections.abc import Sequence
from typing import Any

import torch

from torchfedshard import _native
from torchfedshard.images._steps import translator_of
from torchfedshard.images._torchvision import TransformHolder, is_choice

_MODULE_BOOKKEEPING = set(vars(torch.nn.Module())) - {
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_modules",
}


def _settings_of(value: object) -> dict[str, object] | None:
    """Return the attributes that decide what a known step does, or ``None`` for anything else."""
    if isinstance(value, TransformHolder):
        return {"wrapped": value.__wrapped__}
    if not (translator_of(value) or is_choice(value) or type(value) is torch.nn.ModuleList):
        return None
    return {name: it for name, it in vars(value).items() if name not in _MODULE_BOOKKEEPING}


def key_of(value: Any) -> str:
    """Return a text that is equal for steps that do the same, as each client may build its own."""
    if isinstance(value, dict):
        return repr([(name, key_of(item)) for name, item in value.items() if item is not None])
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(map(key_of, value))})"
    if callable(value):
        return f"{id(type(value))}{key_of(_settings_of(value))}"
    return repr((value.dtype, value.tolist()) if hasattr(value, "ndim") else value)


class Watch:
    """Notices when a setting of a known step within ``transforms`` is changed."""

    def __init__(self, transforms: Sequence[object]) -> None:
        self._containers: list[object] = []
        self._arrays: list[Any] = []
        self._visit(tuple(transforms))
        self._items = _native.ItemWatch(self._containers)
        self._values = [array.tolist() for array in self._arrays]
        self._default_dtype = torch.get_default_dtype()

    def has_changed(self) -> bool:
        if self._items.has_changed() or torch.get_default_dtype() is not self._default_dtype:
            return True
        return bool(self._arrays) and [array.tolist() for array in self._arrays] != self._values

    def _visit(self, value: Any) -> None:
        if callable(value):
            if (settings := _settings_of(value)) is not None:
                if not isinstance(value, TransformHolder):
                    self._containers.append(vars(value))
                self._visit(tuple(settings.values()))
        elif isinstance(value, dict | list | tuple):
            if not isinstance(value, tuple):
                self._containers.append(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._visit(item)
        elif hasattr(value, "ndim"):
            self._arrays.append(value)
