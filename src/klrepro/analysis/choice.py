"""Each arm's final score on dev, by which a grid's best cell is chosen."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from klrepro.analysis.study import Study
from klrepro.protocol.intervals import Interval, accuracy_interval


@dataclass(frozen=True)
class Candidate:
    arm: str
    cell_of: str | None
    cell: dict[str, Any]
    """Empty outside a grid."""
    strict: float
    strict_interval: Interval
    lenient: float


@dataclass(frozen=True)
class Choice:
    candidates: list[Candidate]
    best: list[str]
    """By the strict score. Of several that tie, the first is chosen."""
    is_final: bool
    """Whether every planned run has ended."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for each in self.candidates for key in each.cell))


def choose_on_dev(study: Study) -> Choice:
    candidates = []
    for arm, runs in study.ended.items():
        strict, lenient = ([run.dev[-1].share(score) for run in runs] for score in ("strict", "lenient"))
        interval = accuracy_interval(strict, len(runs[0].dev[-1].strict), study.protocol.confidence)
        notes = runs[0].manifest.report
        candidates.append(Candidate(arm, notes.cell_of, notes.cell, fmean(strict), interval, fmean(lenient)))
    top = max((each.strict for each in candidates), default=0.0)
    is_final = not study.not_started and all(run.has_ended for run in study.runs)
    return Choice(candidates, [each.arm for each in candidates if each.strict > top - 1e-12], is_final)
