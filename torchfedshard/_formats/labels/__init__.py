"""Reads labels from a file or a folder, with one module for each format."""
