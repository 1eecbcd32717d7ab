"""The batch stage under a budget of tokens."""
