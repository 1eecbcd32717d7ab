"""Samples as bytes, and back."""
