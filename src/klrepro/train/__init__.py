"""Training with verl's own trainer. `supervisor` starts `driver` in a process of its own, which starts Ray."""
