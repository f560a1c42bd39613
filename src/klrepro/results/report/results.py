"""A study's results, as the tables, the charts and the templates read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from klrepro.record.manifest import ReportNotes
from klrepro.record.scores import Score
from klrepro.record.upgrade import upgrade_report_options
from klrepro.results.analysis.arms import ArmEpoch
from klrepro.results.analysis.curves import CurvePoint
from klrepro.results.analysis.kl import Settling, settling_by_arm
from klrepro.results.analysis.outside import Baseline
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import StudySummary, Summary, build_summary
from klrepro.results.analysis.verdicts import Claim, why_out_of_scope
from klrepro.results.report.phrases import model_label, phrase, problems_label
from klrepro.results.statistics import Interval
from klrepro.spec.recipe import Recipe

_CLAIMS_WITHOUT_A_STUDY = ("speed", "memory")

Rows = list[dict[str, Any]]
"""The summary's `sampled` or `transfer`: a row for the starting model, and one for each run."""


@dataclass(frozen=True)
class Results:
    study: Study
    """What was run."""
    summary: StudySummary
    """What came out."""

    @classmethod
    def of(cls, study: Study, reference: Summary | None = None) -> "Results":
        return cls(study, build_summary(study, reference))

    @cached_property
    def notes(self) -> ReportNotes:
        """What the study's file asks of its report."""
        first = self.study.first
        return ReportNotes.model_validate(upgrade_report_options(first.study, first.report.model_dump()))

    @cached_property
    def settling(self) -> list[Settling]:
        return settling_by_arm(self.study.ended, self.summary.confidence)

    @cached_property
    def claims(self) -> list[Claim]:
        """The summary's claims. One that belongs to another study describes that study, for a newcomer's sake."""
        return [_in_plain_words(claim, self.study) for claim in self.summary.claims]

    @property
    def has_a_verdict(self) -> bool:
        return not self.study.hides_test and any(claim.verdict != "not tested" for claim in self.summary.claims)

    @property
    def is_about_the_post(self) -> bool:
        return self.has_a_verdict or (self.notes.about_the_post and not self.study.hides_test)

    @property
    def main_table(self) -> str:
        """The name of the table that opens the report. A grid's has dev scores, so that no reader chooses by test."""
        if self.study.hides_test or self.notes.sections[:1] == ["grid"]:
            return "grid"
        return "accuracy" if self.study.trains else "start"

    @property
    def has_curves(self) -> bool:
        """Whether a run was evaluated between its start and its end, or will be."""
        return any(run.manifest.epochs > 1 or run.mid_epoch for run in self.study.runs)

    def recipe(self, arm: str) -> Recipe:
        return next(run.manifest.recipe for run in self.study.runs if run.arm == arm)

    def means(self, field: str) -> dict[str, float]:
        """Each arm's mean of one field of its runs' `Training`. An arm that lacks the field is left out."""
        means = {}
        for arm in self.summary.arms:
            values = [getattr(run.training, field) for run in self.summary.ended_runs(arm.arm)]
            known = [value for value in values if value is not None]
            if known:
                means[arm.arm] = fmean(known)
        return means


@dataclass(frozen=True)
class UntrainedScores:
    """The starting model's test scores with one prompt."""

    shots: int
    scores: ArmEpoch | Baseline


def start_scores(study: Study) -> list[UntrainedScores]:
    """The scores with the prompt of training, and then those with the baseline's worked examples."""
    starts = []
    if arms := list(study.arms.values()):
        starts.append(UntrainedScores(study.first.recipe.data.shots, arms[0].epochs[0]))
    if study.baseline:
        starts.append(UntrainedScores(study.baseline.shots, study.baseline))
    return starts


def share_of(scores: ArmEpoch | Baseline | CurvePoint, score: Score) -> float:
    return scores.strict if score == "strict" else scores.lenient


def interval_of(scores: ArmEpoch | Baseline | CurvePoint, score: Score) -> Interval:
    return scores.strict_interval if score == "strict" else scores.lenient_interval


def grid_keys(cells: Sequence[dict[str, object]]) -> list[str]:
    """The settings that these cells of a grid vary, in the order in which they first appear."""
    return list(dict.fromkeys(key for cell in cells for key in cell))


def by_arm(rows: Rows) -> dict[str | None, Rows]:
    """Groups the rows. The starting model has no arm, so its key is None."""
    groups: dict[str | None, Rows] = {}
    for row in rows:
        groups.setdefault(row["arm"], []).append(row)
    return groups


def mean_pass_at(rows: Rows, score: Score, k: int) -> float:
    if k == 1:
        return fmean(row[score] for row in rows)
    key = "pass_at" if score == "strict" else "lenient_pass_at"
    return fmean(row[key][str(k)] for row in rows)


def mean_change(rows: Rows, score: Score) -> float | None:
    changes = [row["change"][score]["difference"] for row in rows if row["change"]]
    return fmean(changes) if changes else None


def _in_plain_words(claim: Claim, study: Study) -> Claim:
    if claim.verdict != "not tested" or claim.id in _CLAIMS_WITHOUT_A_STUDY:
        return claim
    scope = study.protocol.scope_of(claim.id, study.first.study)
    is_of_this_study = scope.study == study.first.study and scope.base == study.first.base
    if is_of_this_study or claim.reason != why_out_of_scope(study, scope):
        return claim
    reason = phrase("another_experiment", scope, model_label(scope.model), problems_label(scope.dataset))
    return replace(claim, reason=reason)
