"""From a dataset and a sampler to batches."""
