"""Warnings that point at the user's line."""

import inspect
import warnings

_OWN_MODULES = ("torchfedshard.", "torch.utils.data.", "contextlib")


def warn(message: str) -> None:
    """Python shows a warning once for each line, so that line must be the user's."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
