"""Duplicates and secrets: finding them, and leaving them out."""
