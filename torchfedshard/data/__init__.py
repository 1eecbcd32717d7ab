"""Datasets, preprocessing and loaders. Import them from ``torchfedshard``."""
