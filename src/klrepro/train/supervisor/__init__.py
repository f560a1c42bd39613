"""Outside the trainer's process: preflight, smoke test, launch, resume, rollback, OOM recovery and Ray."""
