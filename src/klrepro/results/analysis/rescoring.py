"""Where the newest scorer reads an answer otherwise than the one that its study began with, and keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from klrepro.record.answers import Answer
from klrepro.record.manifest import Manifest
from klrepro.record.scores import Scored
from klrepro.results.analysis.runs import RunResult
from klrepro.tasks import SCORER_VERSION
from klrepro.tasks.graders import GRADERS
from klrepro.tasks.graders.base import Sample


@dataclass(frozen=True)
class Rescored:
    """One of a run's test evaluations, by both scorers."""

    stored: Scored
    newest: Scored

    @property
    def differs(self) -> np.ndarray:
        """A flag for each problem, in the order of the ids."""
        return (self.stored.strict != self.newest.strict) | (self.stored.lenient != self.newest.lenient)


RescoredEpochs = dict[tuple[str, int], Rescored]
"""By a run's id and an epoch. It has only the evaluations in which the scorers differ."""


def rescore(runs: Sequence[RunResult], scorer_version: int) -> RescoredEpochs:
    found = {}
    for run in runs:
        if not can_rescore(run.manifest, scorer_version):
            continue
        for epoch, stored in enumerate(run.test):
            rescored = Rescored(stored, by_the_newest_scorer(run.record.read_answers("test", epoch), run.manifest))
            if rescored.differs.any():
                found[run.manifest.run_id, epoch] = rescored
    return found


def can_rescore(manifest: Manifest, scorer_version: int) -> bool:
    """Whether a newer scorer exists that a report may use. A report runs no code, neither a user's nor a model's."""
    grader = GRADERS.get(manifest.grader.name if manifest.grader else "number")
    return scorer_version < SCORER_VERSION and grader is not None and not grader.runs_code


def by_the_newest_scorer(answers: Sequence[Answer], manifest: Manifest) -> Scored:
    if manifest.grader:
        grades = GRADERS[manifest.grader.name].grade_all([Sample(answer.output, answer.gold) for answer in answers])
        answers = [replace(answer, grade=grade) for answer, grade in zip(answers, grades, strict=True)]
    return Scored.of(answers)
