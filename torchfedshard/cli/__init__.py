"""The ``torchfedshard`` command: arguments in, calls out."""

from torchfedshard.cli._main import main

__all__ = ["main"]
