"""Carries bytes between ranks."""
