"""Training with verl's own trainer. `supervisor` has `launcher` start `driver`, which starts Ray."""
