"""Samples by index, and the wrappers."""

# These register the readers of torch's own datasets.
from torchfedshard.datasets import _concat, _subset, _tensors  # noqa: F401
