"""Many clients on a few ranks: cohorts, turns and their stacking."""
