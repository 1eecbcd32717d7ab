"""Where training stands: the value, its stored form, and its owner."""
