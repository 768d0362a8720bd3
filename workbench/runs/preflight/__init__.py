"""Checks before a run starts: will it fit, and how long will it take?"""
