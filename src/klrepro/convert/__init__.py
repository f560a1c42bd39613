"""From a plain verl command to a study, and back."""
