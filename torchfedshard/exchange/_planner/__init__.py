"""Chooses the moves that lower skew the most within limits."""
