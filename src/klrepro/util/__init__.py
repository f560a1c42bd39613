"""Errors, files, paths and the terminal. Nothing here knows about training."""
