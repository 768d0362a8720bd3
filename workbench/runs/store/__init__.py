"""Runs on disk: the folder, its checkpoints and metrics, and the list of runs."""
