"""The problems, their prompt, the scorers and the rewards."""

# Raise this whenever a scorer would judge any answer differently.
SCORER_VERSION = 1
