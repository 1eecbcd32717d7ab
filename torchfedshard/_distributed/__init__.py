"""Which rank this is, and collectives that fail together."""
