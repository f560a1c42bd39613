"""A row for each arm, from its records. Summaries are not read, so one version of the scorers scores every row."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

from klrepro.analysis.arms import ArmResult, average_arm, group_by_arm
from klrepro.analysis.results import RunResult, read_runs
from klrepro.protocol.rules import Protocol
from klrepro.record.archive import ArchiveElsewhereError, opened
from klrepro.record.manifest import Manifest
from klrepro.record.planned_runs import hides_test, read_planned_runs
from klrepro.record.store import list_records
from klrepro.share.tabulate.places import Place
from klrepro.tasks import SCORER_VERSION
from klrepro.util.digests import digest_of_value
from klrepro.util.errors import InputError

# An id stands for one question in these. In other data it may be a row's number, so all of the data must agree.
_FIXED_IDS = ("gsm8k", "generated")


@dataclass(frozen=True)
class Row:
    label: str
    folder: Path
    runs: list[RunResult]
    result: ArmResult
    steps: list[float]
    """By epoch, as a mean over seeds."""
    problems: str
    """The same for rows that were tested on the same problems."""
    split: str = "test"

    @property
    def first(self) -> Manifest:
        return self.runs[0].manifest

    @property
    def tested_on(self) -> str:
        return f"{self.first.problems[self.split]:,} {self.first.dataset.name} {self.split} problems ({self.problems})"


def read_rows(places: Sequence[Place], protocol: Protocol, split: str = "test") -> tuple[list[Row], list[str]]:
    """Also returns what a reader must be told about their runs."""
    read = cache(
        lambda study: read_runs(study, read_planned_runs(study), SCORER_VERSION) if list_records(study) else []
    )
    rows: list[Row] = []
    notes: list[str] = []
    with ExitStack() as archives:
        folder_of = cache(lambda path: archives.enter_context(opened(path)))
        for place in places:
            try:
                study = folder_of(place.study)
            except ArchiveElsewhereError as error:
                if len(places) == 1:
                    raise
                notes.append(str(error))
                continue
            runs = [run for run in read(study) if place.arm in (None, run.manifest.arm)]
            if split == "test" and hides_test(study, (run.manifest.config["recipe"] for run in runs)):
                raise InputError(
                    f"{place.study} hides its test scores. Use --split dev, or klrepro report --show-test."
                )
            arms = group_by_arm(runs)
            for arm, ended in arms.items():
                label = place.label if place.names_one and len(arms) == 1 else f"{place.label}: {arm}"
                rows.append(_row(label, place.study, ended, protocol, split))
                notes += _cautions(label, ended, protocol)
            notes += _left_out(replace(place, study=study), runs)
    if not rows:
        raise InputError(f"No run has ended in {', '.join(str(each.study / (each.arm or '')) for each in places)}.")
    for label, count in Counter(row.label for row in rows).items():
        if count > 1:
            raise InputError(f"{count} rows would be called '{label}'. Give each its own label, as LABEL=DIR.")
    return rows, notes


def _row(label: str, folder: Path, runs: list[RunResult], protocol: Protocol, split: str) -> Row:
    runs = [replace(run, test=getattr(run, split)) for run in runs]  # what follows reads `test`
    problems = {_problems_of(run, split) for run in runs}
    if len(problems) > 1:
        raise InputError(f"The seeds of '{label}' answered different problems. Run: klrepro verify {folder}")
    result = average_arm(runs, protocol.confidence)
    evaluated = [[event["step"] for event in run.history.of("evaluation")] for run in runs]
    steps = [fmean(each[: epoch.epoch + 1][-1] for each in evaluated) for epoch in result.epochs]
    return Row(label, folder, runs, result, steps, problems.pop(), split)


def _problems_of(run: RunResult, split: str) -> str:
    """Not the data's revision alone, which also changes with the training problems and the prompt."""
    data = run.manifest.dataset
    golds = sorted((answer.id, answer.gold) for answer in run.record.read_answers(split, 0))
    grader = [run.manifest.grader.model_dump()] if run.manifest.grader else []
    return digest_of_value([data.name if data.name in _FIXED_IDS else data.revision, golds, *grader])[:8]


def _cautions(label: str, runs: Sequence[RunResult], protocol: Protocol) -> list[str]:
    seeds = {
        "Stopped by the guard, and counted at the last evaluated epoch": [
            run.manifest.seed for run in runs if run.manifest.status == "stopped"
        ],
        "Collapsed, and counted": [run.manifest.seed for run in runs if run.has_collapsed(protocol.collapse_rule)],
    }
    return [f"{what}: '{label}', {_seeds(found)}." for what, found in seeds.items() if found]


def _left_out(place: Place, runs: Sequence[RunResult]) -> list[str]:
    expected = {*read_planned_runs(place.study).runs, *((run.manifest.arm, run.manifest.seed) for run in runs)}
    missing: dict[str, list[int]] = {}
    for arm, seed in sorted(expected - {(run.manifest.arm, run.manifest.seed) for run in runs if run.has_ended}):
        if place.arm in (None, arm):
            missing.setdefault(arm, []).append(seed)
    notes = [f"Unfinished or missing, and left out: '{place.label}', {arm}, {_seeds(s)}." for arm, s in missing.items()]
    return notes or [f"Without a run, and left out: '{place.label}'."] * (not runs)


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
