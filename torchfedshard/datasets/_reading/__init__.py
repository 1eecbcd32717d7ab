"""The description of a dataset, and the readers that load samples by it."""
