"""The scores of one file of answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from klrepro.record.answers import Answer
from klrepro.record.store import MANIFEST, RunRecord, list_records
from klrepro.tasks import SCORER_VERSION
from klrepro.tasks.graders.number import LENIENT
from klrepro.tasks.strict import strict_answer, strict_score
from klrepro.util.errors import InputError

Score = Literal["strict", "lenient"]
SCORES: tuple[Score, ...] = ("strict", "lenient")


@dataclass(frozen=True)
class Scored:
    """One file of answers. The arrays hold a flag for each problem, in the order of the ids."""

    strict: np.ndarray
    lenient: np.ndarray
    formatted: float
    """The share that is in the format asked for, right or wrong."""
    truncated: float
    in_format: np.ndarray = field(default_factory=lambda: np.array([]))
    """The flags behind `formatted`."""

    @classmethod
    def of(cls, answers: Sequence[Answer], scorer_version: int = SCORER_VERSION) -> "Scored":
        answers = sorted(answers, key=lambda answer: answer.id)
        flags = np.array([_flags(answer, scorer_version) for answer in answers], dtype=bool)
        return cls(
            strict=flags[:, 0],
            lenient=flags[:, 1],
            formatted=int(flags[:, 2].sum()) / len(answers),
            truncated=sum(answer.finish_reason == "length" for answer in answers) / len(answers),
            in_format=flags[:, 2],
        )

    def share(self, score: Score) -> float:
        return float(getattr(self, score).mean())

    def shares(self) -> dict[str, float]:
        rates = {"format_rate": self.formatted, "truncated": self.truncated}
        return {"n": len(self.strict), **{score: self.share(score) for score in SCORES}, **rates}


def is_strictly_right(answer: Answer) -> bool:
    return answer.grade.strict if answer.grade else strict_score(answer.output, answer.gold)


def _flags(answer: Answer, scorer_version: int) -> tuple[bool, bool, bool]:
    if answer.grade:
        return answer.grade.strict, answer.grade.lenient, answer.grade.in_format
    lenient = LENIENT[scorer_version].lenient_score(answer.output, answer.gold)
    return is_strictly_right(answer), lenient, strict_answer(answer.output) is not None


def scorer_version_of(study_folder: Path) -> int:
    """A study keeps the scorer that it began with, also for runs that are resumed or added later."""
    records = list_records(study_folder)
    begun = list(filter(RunRecord.has_progress, records)) or records  # a run without a step starts afresh
    versions = {record.read_manifest().scorer_version: record for record in begun}
    for version in versions.keys() - LENIENT.keys():
        raise InputError(
            f"{versions[version].folder / MANIFEST}: scorer_version is {version}, which no klrepro up to this one has "
            "had. If a later one wrote it, upgrade."
        )
    return min(versions, default=SCORER_VERSION)
