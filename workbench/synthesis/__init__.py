"""Datasets that a teacher writes. `generate.py` is the entry point, and each task is one file."""
