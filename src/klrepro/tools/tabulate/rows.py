"""Reads a row for each arm from its records. Summaries are not read, so one version of the scorers scores all rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from os.path import isdir, isfile  # unlike Path's, they take a label that is too long for a file's name
from pathlib import Path

from klrepro.record.archive import ARCHIVE_NOTE, ArchiveElsewhereError, is_packed, opened
from klrepro.record.manifest import Manifest
from klrepro.record.store import MANIFEST
from klrepro.record.study_folder import find_studies, hides_test, list_records, read_planned_runs
from klrepro.results.analysis.arms import ArmResult, average_arm, group_by_arm
from klrepro.results.analysis.comparisons import ArmScores, Comparison, compare_pairs
from klrepro.results.analysis.curves import CurvePoint, curve_of
from klrepro.results.analysis.runs import RunResult, read_runs
from klrepro.results.claims.protocol import Protocol
from klrepro.tasks import SCORER_VERSION
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value
from klrepro.util.paths import run_folder, user_path

# An id stands for one question in these. In other data it may be a row's number, so all of the data must agree.
_DATA_WITH_FIXED_IDS = ("gsm8k", "generated")


@dataclass(frozen=True)
class Place:
    """A study, or one of its arms, that the user named."""

    study: Path
    arm: str | None
    """None stands for all of the study's arms."""
    label: str
    has_own_label: bool = False
    """Whether the user gave the label to this place alone, so that a single row needs no more of a name."""


@dataclass(frozen=True)
class ArmRow:
    label: str
    folder: Path
    runs: list[RunResult]
    result: ArmResult
    curve: list[CurvePoint]
    problems: str
    """A digest, which is the same for rows that were tested on the same problems."""
    split: str

    @property
    def first(self) -> Manifest:
        return self.runs[0].manifest

    @property
    def tested_on(self) -> str:
        return f"{self.first.problems[self.split]:,} {self.first.dataset.name} {self.split} problems ({self.problems})"


def find_places(arguments: Sequence[str]) -> list[Place]:
    """Finds what each [LABEL=]DIR names.

    Studies whose folders have one name, such as results/mini and results/reference/mini, are labelled by their paths.
    """
    places: list[Place] = []
    for argument in arguments:
        label, folder = _label_and_folder(argument)
        places += _places_in(folder, label)
    studies_by_label: dict[str, set[Path]] = {}
    for place in places:
        studies_by_label.setdefault(place.label, set()).add(place.study.resolve())

    def told_apart(place: Place) -> Place:
        is_named_for_its_folder = not place.has_own_label and place.label == place.study.resolve().name
        if is_named_for_its_folder and len(studies_by_label[place.label]) > 1:
            return replace(place, label=str(place.study))
        return place

    return [told_apart(place) for place in places]


def read_rows(places: Sequence[Place], protocol: Protocol, split: str) -> tuple[list[ArmRow], list[str]]:
    """Returns the rows, and what a reader must be told about their runs."""
    rows: list[ArmRow] = []
    notes: list[str] = []
    with ExitStack() as archives:
        # Several places may lie in one study, which is opened and read only once.
        open_study = cache(lambda path: archives.enter_context(opened(path)))
        read_study = cache(_read_study)
        for place in places:
            try:
                folder = open_study(place.study)
            except ArchiveElsewhereError as error:
                if len(places) == 1:
                    raise
                notes.append(str(error))
                continue
            runs = [run for run in read_study(folder) if place.arm in (None, run.manifest.arm)]
            if split == "test" and hides_test(folder, (run.manifest.recipe for run in runs)):
                raise InputError(
                    f"{place.study} hides its test scores. Use --split dev, or klrepro report --show-test."
                )
            arms = group_by_arm(runs)
            for arm, ended in arms.items():
                label = place.label if place.has_own_label and len(arms) == 1 else f"{place.label}: {arm}"
                rows.append(_row(label, place.study, ended, protocol, split))
                notes += _cautions(label, ended, protocol)
            notes += _left_out(place, folder, runs)
    _check_rows(rows, places)
    return rows, notes


def find_baseline(rows: Sequence[ArmRow], name: str) -> ArmRow:
    """Finds a row by its label, or by its arm if only one row has that arm."""
    name = " ".join(name.split())
    matches = [row for row in rows if row.label == name] or [row for row in rows if row.result.arm == name]
    if len(matches) != 1:
        choices = ", ".join(f"'{row.label}'" for row in matches or rows)
        raise InputError(f"--baseline '{name}' names {len(matches) or 'no'} rows. Choose from: {choices}.")
    return matches[0]


def against_baseline(
    rows: Sequence[ArmRow], baseline: ArmRow, protocol: Protocol
) -> tuple[list[Comparison], list[str]]:
    """Returns the other rows' comparisons with the baseline, and what a reader must be told about them.

    Holm's correction is over the rows, for each score.
    """
    others = [row for row in rows if row is not baseline]
    if not others:
        raise InputError(f"'{baseline.label}' is the only row, so nothing can be compared with it.")
    paired = []
    notes = []
    for row in others:
        if row.problems != baseline.problems:
            raise InputError(
                f"'{row.label}' and '{baseline.label}' cannot be paired, as they were tested on different problems: "
                f"{row.tested_on}, and {baseline.tested_on}. Leave out that row, or --baseline."
            )
        if set(row.result.seeds) & set(baseline.result.seeds):
            paired.append(row)
        else:
            notes.append(f"'{row.label}' shares no seed with the baseline, and is not paired.")
    if not paired:
        raise InputError(f"No row shares a seed with '{baseline.label}', so nothing can be paired with it.")
    comparisons = compare_pairs([(_final_scores(baseline), _final_scores(row)) for row in paired], protocol)
    notes += [
        f"'{row.label}' starts from another model than the baseline, so its difference is not training's alone."
        for row in paired
        if row.first.model != baseline.first.model
    ]
    notes += dict.fromkeys(comparison.note for comparison in comparisons if comparison.note)
    return comparisons, notes


def _label_and_folder(argument: str) -> tuple[str | None, Path]:
    """Splits [LABEL=]DIR. Both may hold '=', as in 'lr=1e-5=results/lr=1e-5', so the longest folder wins."""
    if argument and _can_hold_runs(user_path(argument)):
        return None, user_path(argument)
    for position, char in enumerate(argument):
        name = argument[position + 1 :]
        if char == "=" and name and _can_hold_runs(user_path(name)):
            label = " ".join(argument[:position].split())
            if not label:
                raise InputError(f"'{argument}' has an empty label. Write LABEL=DIR, or only DIR.")
            return label, user_path(name)
    raise InputError(f"'{argument}' names no folder. Write DIR or LABEL=DIR, such as 'PPO=results/mini/kl_ppo'.")


def _can_hold_runs(path: Path) -> bool:
    is_archive = path.suffix == ".zip" and isfile(path)  # noqa: PTH113
    return isdir(path) or is_archive or isfile(path.parent / ARCHIVE_NOTE)  # noqa: PTH112, PTH113


def _places_in(folder: Path, label: str | None) -> Iterator[Place]:
    def labelled(study: Path, arm: str | None) -> Place:
        return Place(study, arm, label or study.resolve().name, has_own_label=label is not None)

    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a single run. Name its arm's folder or its study's: every seed counts.")
    if not folder.exists():  # an arm inside an archive
        yield labelled(folder.parent, folder.name)
    elif any(folder.glob(str(run_folder(".", "*") / MANIFEST))):  # an arm's folder
        arm = folder.resolve()
        study = folder.parent if folder.parent.resolve() == arm.parent else arm.parent  # as typed, unless a link or "."
        yield labelled(study, arm.name)
    elif is_packed(folder) or list_records(folder):
        yield labelled(folder, None)
    else:
        for study in find_studies(folder):
            name = folder.resolve().name if study == folder else study.relative_to(folder).as_posix()
            yield Place(study, None, f"{label}/{name}" if label else name)


def _read_study(folder: Path) -> list[RunResult]:
    if not list_records(folder):
        return []
    return read_runs(folder, read_planned_runs(folder), SCORER_VERSION)


def _check_rows(rows: Sequence[ArmRow], places: Sequence[Place]) -> None:
    if not rows:
        folders = ", ".join(str(place.study / (place.arm or "")) for place in places)
        raise InputError(f"No run has ended in {folders}.")
    for label, count in Counter(row.label for row in rows).items():
        if count > 1:
            raise InputError(f"{count} rows would be called '{label}'. Give each its own label, as LABEL=DIR.")


def _row(label: str, folder: Path, runs: list[RunResult], protocol: Protocol, split: str) -> ArmRow:
    if split == "dev":
        runs = [_with_dev_as_test(run) for run in runs]
    problems = {_digest_of_problems(run, split) for run in runs}
    if len(problems) > 1:
        raise InputError(f"The seeds of '{label}' answered different problems. Run: klrepro verify {folder}")
    result = average_arm(runs, protocol.confidence)
    return ArmRow(label, folder, runs, result, curve_of(runs, protocol.confidence), problems.pop(), split)


def _with_dev_as_test(run: RunResult) -> RunResult:
    """Puts the dev scores where the analysis reads the test scores."""
    return replace(run, test=run.dev, mid_epoch=[replace(each, test=each.dev) for each in run.mid_epoch])


def _digest_of_problems(run: RunResult, split: str) -> str:
    """Covers the ids, the golds and the grader.

    The data's revision alone would not do: it also changes with the training problems and the prompt.
    """
    data = run.manifest.dataset
    source = data.name if data.name in _DATA_WITH_FIXED_IDS else data.revision
    golds = sorted((answer.id, answer.gold) for answer in run.record.read_answers(split, 0))
    parts: list[object] = [source, golds]
    if run.manifest.grader:
        parts.append(run.manifest.grader.model_dump())
    return digest_of_value(parts)[:8]


def _cautions(label: str, runs: Sequence[RunResult], protocol: Protocol) -> list[str]:
    notes = []
    if stopped := [run.manifest.seed for run in runs if run.manifest.status == "stopped"]:
        notes.append(f"Stopped by the guard, and counted at the last evaluated epoch: '{label}', {_seeds(stopped)}.")
    if collapsed := [run.manifest.seed for run in runs if run.has_collapsed(protocol.collapse_rule)]:
        notes.append(f"Collapsed, and counted: '{label}', {_seeds(collapsed)}.")
    return notes


def _left_out(place: Place, folder: Path, runs: Sequence[RunResult]) -> list[str]:
    """Names the runs of a place that have not ended. `folder` holds its records, out of any archive."""
    begun = {(run.manifest.arm, run.manifest.seed) for run in runs}
    ended = {(run.manifest.arm, run.manifest.seed) for run in runs if run.has_ended}
    expected = begun.union(read_planned_runs(folder).runs)
    missing: dict[str, list[int]] = {}
    for arm, seed in sorted(expected - ended):
        if place.arm in (None, arm):
            missing.setdefault(arm, []).append(seed)
    if not missing and not runs:
        return [f"Without a run, and left out: '{place.label}'."]
    return [
        f"Unfinished or missing, and left out: '{place.label}', {arm}, {_seeds(seeds)}."
        for arm, seeds in missing.items()
    ]


def _seeds(seeds: Sequence[int]) -> str:
    noun = "seed" if len(seeds) == 1 else "seeds"
    return f"{noun} {', '.join(map(str, seeds))}"


def _final_scores(row: ArmRow) -> ArmScores:
    return ArmScores.at_the_end(row.label, row.runs)
