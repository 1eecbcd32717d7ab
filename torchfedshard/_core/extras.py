"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import ``module``, or raise an ``ImportError`` that gives the install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}: run "
            f"`pip install 'torchfedshard[{extra}]'`, or `pip install '.[{extra}]'` in a checkout"
        ) from error
