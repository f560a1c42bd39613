"""The run record: the only thing that crosses from training to analysis. See docs/records.md."""

FORMAT = 1
