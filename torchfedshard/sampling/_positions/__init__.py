"""Where training stands. ``rules.py`` says what the next pass reads, so begin there."""
