"""Helpers for arrays and for the tuples and dicts that hold them. They know no dataset."""
