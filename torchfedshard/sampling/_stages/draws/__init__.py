"""The draw stage: how often each sample of a source comes in an epoch."""
