"""From a recipe to runs: verl's config, the checks and the cost."""
