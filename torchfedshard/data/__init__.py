"""Datasets, file readers, preprocessing and loaders. Import them from ``torchfedshard``."""
