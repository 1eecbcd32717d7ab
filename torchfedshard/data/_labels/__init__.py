"""Reads labels from a file or a folder, with one module for each format."""

from torchfedshard.data._labels._read import read_labels

__all__ = ["read_labels"]
