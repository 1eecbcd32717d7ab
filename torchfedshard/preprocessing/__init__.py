"""From a labelled dataset to cached arrays for each client."""
