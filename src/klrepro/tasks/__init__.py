"""The problems, their prompt, the scorers and the rewards."""

# Raise this whenever a scorer would judge any answer differently, and keep the old one in graders/number.py.
SCORER_VERSION = 3
