"""Samples by index, and the wrappers."""

# These register the readers of torch's own wrappers.
from torchfedshard.datasets import _concat, _subset  # noqa: F401
