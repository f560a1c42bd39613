"""Typed recipes, their translation to verl, and the plan of a study. Nothing here needs torch."""
