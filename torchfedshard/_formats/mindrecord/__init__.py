"""Reads MindSpore's MindRecord files, without MindSpore."""
