"""The cache of ``TransformedDataset``, which keeps samples in memory that workers share."""
