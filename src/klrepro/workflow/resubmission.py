"""What happens when a scheduler's job ends early: its cause is shown, and it is submitted again if it got anywhere."""

import contextlib
import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from klrepro.record.store import RunRecord
from klrepro.util.errors import KlreproError
from klrepro.util.files import read_json, write_atomically
from klrepro.util.terminal import say
from klrepro.workflow.scheduling import cause_file, event_of


class FailedJobs(logging.Filter):
    """For Snakemake's logger, which is the only place where a workflow hears of a job that will be retried."""

    def __init__(self, train_rule: Any, records: Mapping[Path, RunRecord], failure_note: Path) -> None:
        """`records` are the runs', by their jobs' logs."""
        super().__init__()
        self._rule, self._retries, self._failure_note = train_rule, train_rule.restart_times, failure_note
        self._records = records
        self._checkpoints = {log: _newest_checkpoint(record) for log, record in records.items()}
        self._useful_jobs: Counter[Path] = Counter()

    def filter(self, message: logging.LogRecord) -> bool:
        if event_of(message) != "job_error":
            return True
        log, *scheduler_logs = map(Path, vars(message)["log"])
        self._show_cause(log, vars(message)["rule_msg"])
        for path in scheduler_logs:
            say(f"The job's own output is in {path}")
        if log in self._records and (step := _newest_checkpoint(self._records[log])) > self._checkpoints[log]:
            # However long a run is, it has few checkpoints, so this cannot go on for ever.
            self._checkpoints[log] = step
            self._useful_jobs[log] += 1
            self._rule.restart_times = self._retries + max(self._useful_jobs.values())
            say(f"It reached the checkpoint of step {step}, so it does not count as an attempt.")
        return False

    def _show_cause(self, log: Path, schedulers_account: str | None) -> None:
        self._failure_note.unlink(missing_ok=True)
        if not cause_file(log).exists():  # as after the time limit
            return say(f"The job {log.stem} ended early. {schedulers_account or ''}".strip())
        cause = read_json(cause_file(log))
        cause_file(log).unlink()
        say(f"error: {cause['message']}")
        write_atomically(self._failure_note, str(cause["exit_code"]))


def _newest_checkpoint(record: RunRecord) -> int:
    with contextlib.suppress(KlreproError, OSError):  # the job names the damage
        return record.history().newest_checkpoint
    return 0
