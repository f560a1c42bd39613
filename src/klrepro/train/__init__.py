"""Training with verl's own trainer. `supervisor` looks after a run from outside, and `runtime` runs inside verl."""
