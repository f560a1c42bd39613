"""Reads a study as pandas DataFrames, for `klrepro.load`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike

import pandas as pd

from klrepro.record.answers import read_answers
from klrepro.record.archive import opened
from klrepro.record.events import EpochEvaluationEvent, EvaluationEvent
from klrepro.record.scores import SCORES, Scored, scorer_version_of
from klrepro.record.study_folder import hides_test, read_planned_runs
from klrepro.results.analysis.rescoring import Rescored, by_the_newest_scorer, can_rescore
from klrepro.results.analysis.runs import RunResult, read_runs
from klrepro.tasks.problems import EVALUATED_SPLITS
from klrepro.util.paths import user_path
from klrepro.verl.metrics import without_test_scores

_ANSWER_COLUMNS = (
    "arm",
    "seed",
    "split",
    "step",
    "epoch",
    "id",
    "gold",
    "output",
    "finish_reason",
    "strict",
    "lenient",
    "in_format",
    "read_otherwise",
)


@dataclass(frozen=True)
class StudyFrames:
    runs: pd.DataFrame
    """A row for each run, with its last scores and a grid's values."""
    metrics: pd.DataFrame
    """A row for each step that was not abandoned, with verl's metrics."""
    answers: pd.DataFrame
    """A row for each dev and test answer of each evaluation, with its scores."""


def load(path: str | PathLike[str], show_test: bool) -> StudyFrames:
    """Reads a study from its folder, which may hold it as an archive, or from the archive itself."""
    with opened(user_path(str(path))) as folder:
        runs = read_runs(folder, read_planned_runs(folder))
        is_hidden = not show_test and hides_test(folder, (run.manifest.recipe for run in runs))
        splits = ["dev"] if is_hidden else EVALUATED_SPLITS
        answers = pd.DataFrame(_answer_rows(runs, splits, scorer_version_of(folder)), columns=_ANSWER_COLUMNS)
    return StudyFrames(
        runs=pd.DataFrame(_run_row(run, splits) for run in runs),
        metrics=_metrics_frame(runs, hide_test=is_hidden),
        answers=answers.astype({"epoch": "Int64"}),
    )


def _run_row(run: RunResult, splits: Sequence[str]) -> dict[str, object]:
    manifest = run.manifest
    row: dict[str, object] = {
        "arm": run.arm,
        "seed": manifest.seed,
        "status": manifest.status,
        "run_id": manifest.run_id,
        "model": manifest.model.name,
        "dataset": manifest.dataset.name,
        "steps": run.training.steps,
    }
    for split, prefix in (("test", ""), ("dev", "dev_")):
        by_epoch = run.by_epoch(split) if split in splits else []
        for score in SCORES:
            row[prefix + score] = by_epoch[-1].share(score) if by_epoch else None
    return row | manifest.report.cell


def _metrics_frame(runs: Sequence[RunResult], *, hide_test: bool) -> pd.DataFrame:
    rows = []
    for run in runs:
        for step in run.steps:
            shown = without_test_scores(step) if hide_test else step
            rows.append({"arm": run.arm, "seed": run.manifest.seed} | shown.as_row())
    return pd.DataFrame(rows, columns=None if rows else ["arm", "seed", "step"])


def _answer_rows(runs: Sequence[RunResult], splits: Sequence[str], scorer_version: int) -> Iterator[tuple[object, ...]]:
    for run in runs:
        for evaluation in run.history.evaluations:
            for split in splits:
                yield from _rows_of_evaluation(run, evaluation, split, scorer_version)


def _rows_of_evaluation(
    run: RunResult, evaluation: EvaluationEvent, split: str, scorer_version: int
) -> Iterator[tuple[object, ...]]:
    """Gives the cells of each answer in the order of _ANSWER_COLUMNS."""
    epoch = evaluation.epoch if isinstance(evaluation, EpochEvaluationEvent) else None
    place = (run.arm, run.manifest.seed, split, evaluation.step, epoch)
    scored = _scores_of(run, evaluation, split)
    answers = sorted(read_answers(run.record.answers_of(split, evaluation)), key=lambda answer: answer.id)
    newest = by_the_newest_scorer(answers, run.manifest) if can_rescore(run.manifest, scorer_version) else scored
    differs = Rescored(scored, newest).differs
    for answer, *flags in zip(answers, scored.strict, scored.lenient, scored.in_format, differs, strict=True):
        yield (*place, answer.id, answer.gold, answer.output, answer.finish_reason, *map(bool, flags))


def _scores_of(run: RunResult, evaluation: EvaluationEvent, split: str) -> Scored:
    if isinstance(evaluation, EpochEvaluationEvent):
        return run.by_epoch(split)[evaluation.epoch]
    by_step = {mid_epoch.step: mid_epoch for mid_epoch in run.mid_epoch}
    return getattr(by_step[evaluation.step], split)
