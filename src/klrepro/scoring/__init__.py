"""Scores of a single answer."""

# Raise this whenever a scorer would judge any answer differently.
SCORER_VERSION = 1
