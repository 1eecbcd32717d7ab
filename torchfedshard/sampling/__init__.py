"""In what order a rank reads, and in which batches."""
