"""Keeps the bytes that arrive, in memory or on disk."""
