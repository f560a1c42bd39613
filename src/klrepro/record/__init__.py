"""The run record: the only thing that crosses from training to analysis. See docs/reference.md."""

FORMAT = 1
