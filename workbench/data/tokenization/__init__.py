"""Canonical rows → tokens and masks, cut to the length limit and written to the cache."""
