"""Reads batches from any dataset, and moves them to a device. Loaders and schedules share it."""
