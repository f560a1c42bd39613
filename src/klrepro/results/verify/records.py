"""Checks that a study's records are whole, unchanged and consistent, down to each answer and its grade."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from klrepro.record.answers import Answer, answers_in, read_answer_rows, read_answers
from klrepro.record.evaluations import StoredEvaluation, find_evaluations
from klrepro.record.events import EpochEvaluationEvent, StoppedEvent
from klrepro.record.golds import gold_digest, golds_of, packaged_golds
from klrepro.record.history import History
from klrepro.record.manifest import GraderNote, Manifest
from klrepro.record.scores import scorer_version_of, strict_share
from klrepro.record.store import EVENTS, MANIFEST, METRICS, RunRecord
from klrepro.record.study_folder import STUDY_FILE, for_each_run, identity_faults, list_records, read_planned_runs
from klrepro.results.analysis.runs import MALFORMED, read_recipe, run_faults
from klrepro.results.analysis.summary import Summary
from klrepro.spec.lookup import checksum_of_code
from klrepro.spec.own_files import checksums_in, own_algorithm
from klrepro.spec.recipe import Recipe
from klrepro.spec.tasks import TASKS
from klrepro.tasks.graders import GRADERS, find_grader
from klrepro.tasks.graders.base import Grade, Grader, Sample
from klrepro.tasks.problems import EVALUATED_SPLITS, SPLITS
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.files import JsonObject
from klrepro.util.paths import run_folder


@dataclass
class GradeCheck:
    """What came of grading the stored answers again."""

    faults: list[str] = field(default_factory=list)
    skipped_graders: set[str] = field(default_factory=set)
    """The graders that were not run, since they run somebody else's code."""
    timed_out: int = 0

    @property
    def notes(self) -> list[str]:
        notes = [
            f"The grades by {name} are taken as stored, under their checksums, since grading again would run somebody "
            f"else's code. To do that, pass --grader {name}."
            for name in sorted(self.skipped_graders)
        ]
        if self.timed_out:
            notes.append(
                f"Grades that are taken as stored, since the grader ran out of time then or now: {self.timed_out:,}."
            )
        return notes


@dataclass(frozen=True)
class _ExpectedAnswers:
    """What a file of answers must hold."""

    golds: Mapping[str, str]
    """The digest of each problem's gold, by id."""
    samples: int
    has_grades: bool


def record_faults(folder: Path, summary: Summary) -> Iterator[str]:
    """Says all that is wrong with a study's records. `summary` is the stored one, which lists runs that must exist."""
    records = list_records(folder)
    yield from _guarded(folder, identity_faults(_readable_manifests(records)))
    yield from _guarded(folder, _missing_runs(folder, summary))
    for faults in for_each_run(_list_faults_of_run, records):
        yield from faults
    if records:
        for stored in find_evaluations(folder):
            yield from _guarded(stored.note_file, _evaluation_faults(stored, records[0]))


def check_grades(folder: Path, allowed: str | None) -> GradeCheck:
    """Grades every stored answer again. `allowed` is a grader that may run code: 'code', or FILE.py:FUNCTION."""
    check = GradeCheck()
    scorer_version = scorer_version_of(folder)
    for path, note in _graded_files(folder, scorer_version):
        answers = read_answers(path)
        if not all(answer.grade for answer in answers):
            check.faults.append(f"{path}: an answer lacks its grade by {note.name}.")
        elif grader := _grader_for(note, allowed, scorer_version):
            _grade_again(path, answers, grader, check)
        else:
            check.skipped_graders.add(note.name)
    return check


def _guarded(place: Path, faults: Iterator[str]) -> Iterator[str]:
    """Turns a file that cannot be read into one more fault, so that the other files are still checked."""
    try:
        yield from faults
    except KlreproError as error:
        yield str(error)
    except MALFORMED as error:
        yield f"{place} is damaged ({brief(error)})."


def _readable_manifests(records: Sequence[RunRecord]) -> dict[Path, Manifest]:
    """Leaves out a manifest that cannot be read, which the check of its run will name."""
    manifests = {}
    for record in records:
        with contextlib.suppress(KlreproError):
            manifests[record.folder] = record.read_manifest()
    return manifests


def _missing_runs(folder: Path, summary: Summary) -> Iterator[str]:
    if not (folder / STUDY_FILE).exists():
        yield f"{folder / STUDY_FILE} is missing."
    reported = _runs_listed(summary, "runs")
    not_started = _runs_listed(summary, "not_started")
    for arm, seed in dict.fromkeys([*read_planned_runs(folder).runs, *reported]):
        record = RunRecord(folder / run_folder(arm, seed))
        if not record.exists() and (arm, seed) not in not_started:
            yield f"{record.folder / MANIFEST} is missing, so the run {arm}, seed {seed} is."


def _runs_listed(summary: Summary, key: str) -> list[tuple[str, int]]:
    return [(run["arm"], run["seed"]) for run in summary.get(key, [])]


def _list_faults_of_run(record: RunRecord) -> list[str]:
    """Gives a list, since a worker process cannot return an iterator."""
    return list(_guarded(record.folder, _faults_of_run(record)))


def _faults_of_run(record: RunRecord) -> Iterator[str]:
    manifest = record.read_manifest()
    for fault in _manifest_faults(record, manifest):
        yield f"{record.folder / MANIFEST}: {fault}"
    for name in record.changed_files(manifest):
        yield f"{record.folder / name} does not match its checksum in the manifest."
    yield from _code_faults(record, read_recipe(record, manifest))
    history = record.history()
    yield from run_faults(record, manifest, history)
    yield from _progress_faults(record, manifest, history)
    for split in EVALUATED_SPLITS:
        expected = _ExpectedAnswers(golds_of(manifest, split), samples=1, has_grades=manifest.grader is not None)
        for event in history.evaluations:
            path = record.answers_of(split, event)
            faults = _training_answer_faults(path, expected, event.strict[split], manifest.scorer_version)
            yield from _guarded(path, faults)


def _manifest_faults(record: RunRecord, manifest: Manifest) -> Iterator[str]:
    if manifest.config.digest != manifest.config_hash:
        yield "config does not match config_hash."
    recipe = read_recipe(record, manifest)
    if manifest.problems != {split: getattr(recipe.data, split) for split in SPLITS}:
        yield "problems differs from its config."
    if manifest.model.name != recipe.model.name or manifest.dataset.name != recipe.data.name:
        yield "the model's or the data set's name differs from its config."
    grader = manifest.grader.name if manifest.grader else "number"
    if grader != recipe.data.grader:
        yield "the grader differs from its config."


def _code_faults(record: RunRecord, recipe: Recipe) -> Iterator[str]:
    """Holds the record's copy of an advantage or a loss to the recipe, also while the run is unfinished."""
    for kind, function in own_algorithm(recipe).items():
        folder = record.code_folder(kind)
        copy = folder / function.file.name
        if folder.exists() and not (copy.is_file() and checksum_of_code([copy], kind) == checksums_in(recipe)[kind]):
            yield f"{folder} does not hold the {kind} that the run had: it does not match {kind}_sha256."


def _progress_faults(record: RunRecord, manifest: Manifest, history: History) -> Iterator[str]:
    """Says where a run's status, its steps and its evaluations do not fit together."""
    stopped = history.last(StoppedEvent)
    steps = [step.number for step in record.steps()]
    if manifest.status == "complete":
        status_fits = stopped is None
        last_step = manifest.steps
    elif manifest.status == "stopped":
        status_fits = stopped is not None
        last_step = stopped.step - 1 if stopped else 0
    else:
        status_fits = not manifest.files
        last_step = len(steps)
    if not status_fits:
        yield f"{record.folder / MANIFEST}: the status {manifest.status} is not what its events say."
    if steps != list(range(1, last_step + 1)):
        yield f"{record.folder / METRICS} does not hold each of {last_step} steps once."
    for fault in _schedule_faults(manifest, history):
        yield f"{record.folder / EVENTS} {fault}"


def _schedule_faults(manifest: Manifest, history: History) -> Iterator[str]:
    is_complete = manifest.status == "complete"
    epochs = manifest.epochs + 1 if is_complete else len(history.evaluated_epochs)
    if history.evaluated_epochs != list(range(epochs)):
        yield "does not hold each epoch's evaluation once."
    every = manifest.recipe.eval_every
    if every and is_complete:
        due = set(range(0, manifest.steps + 1, every)) | {event.step for event in history.of(EpochEvaluationEvent)}
        if [event.step for event in history.evaluations] != sorted(due):
            yield f"does not hold an evaluation for every {every} steps."


def _evaluation_faults(stored: StoredEvaluation, any_run: RunRecord) -> Iterator[str]:
    if not stored.is_intact():
        yield f"{stored.answers_file} does not match its checksum in {stored.note_file.name}."
    note = stored.read_note()
    manifest = any_run.read_manifest()
    golds = packaged_golds(note.task, "test", manifest.problems["test"]) if note.task else golds_of(manifest, "test")
    asked = dict(list(golds.items())[: note.problems])
    grader = _grader_of_task(note.task, manifest.grader, manifest.scorer_version)
    expected = _ExpectedAnswers(asked, note.samples, has_grades=grader is not None)
    _, faults = _check_answers(stored.answers_file, expected)
    yield from faults


def _training_answer_faults(
    path: Path, expected: _ExpectedAnswers, logged: float, scorer_version: int
) -> Iterator[str]:
    """`logged` is the strict score that training noted. It is compared only if the file has no other fault."""
    answers, faults = _check_answers(path, expected)
    if faults:
        yield from faults
        return
    strict = strict_share(answers, scorer_version)
    if not math.isclose(strict, logged, abs_tol=1e-9):
        yield f"{path} scores {strict:.2%}, and {EVENTS} logged {logged:.2%} in training."


def _check_answers(path: Path, expected: _ExpectedAnswers) -> tuple[list[Answer], list[str]]:
    """Reads a file of answers, and gives them with the file's faults."""
    rows = read_answer_rows(path)
    answers = answers_in(path, rows)
    faults = list(_line_faults(path, rows, answers, expected))
    if not faults and not expected.has_grades and any(answer.grade for answer in answers):
        faults.append(f"{path} holds grades, which the grader number never stores.")
    return answers, faults


def _line_faults(
    path: Path, rows: Sequence[JsonObject], answers: Sequence[Answer], expected: _ExpectedAnswers
) -> Iterator[str]:
    lines_by_id: dict[str, list[int]] = defaultdict(list)
    for number, (row, answer) in enumerate(zip(rows, answers, strict=True), 1):
        lines = lines_by_id[answer.id]
        lines.append(number)
        if len(lines) > expected.samples:
            fault = f"the problem is doubled; line {lines[0]} has it too."
        elif answer.id not in expected.golds:
            fault = "this is not one of the study's problems."
        elif gold_digest(answer.id, answer.gold) != expected.golds[answer.id]:
            fault = f"the gold was changed; {answer.gold[:40]!r} is not the data set's."
        elif row.get("check") != answer.check:
            fault = "the answer was changed."
        else:
            continue
        yield f"{path}, line {number} ({answer.id}): {fault}"
    for id in expected.golds:
        if len(lines_by_id[id]) < expected.samples:
            missing = "a sample of the problem" if lines_by_id[id] else "the problem"
            yield f"{path}: {missing} {id} is missing."


def _graded_files(folder: Path, scorer_version: int) -> Iterator[tuple[Path, GraderNote]]:
    """Gives each file whose answers carry grades, with the grader that gave them."""
    study_grader = None
    for record in list_records(folder):
        study_grader = record.read_manifest().grader
        if study_grader is None:
            continue
        for event in record.history().evaluations:
            for split in EVALUATED_SPLITS:
                yield record.answers_of(split, event), study_grader
    for stored in find_evaluations(folder):
        grader = _grader_of_task(stored.read_note().task, study_grader, scorer_version)
        if grader:
            yield stored.answers_file, grader


def _grader_of_task(task: str | None, study_grader: GraderNote | None, scorer_version: int) -> GraderNote | None:
    """Gives the grader of an evaluation, whose `task` is None if it is the study's own. `number` is given as None."""
    if task is None:
        return study_grader
    if task not in TASKS or TASKS[task].grader == "number":
        return None
    name = TASKS[task].grader
    return GraderNote(name=name, version=find_grader(name, scorer_version).version)


def _grader_for(note: GraderNote, allowed: str | None, scorer_version: int) -> Grader | None:
    """Finds the grader that a record names, unless it runs code and the user has not allowed it."""
    grader = find_grader(note.name, scorer_version) if note.name in GRADERS else None
    if grader is None or grader.runs_code:
        if not allowed:
            return None
        grader = find_grader(allowed, scorer_version)
        if grader.name != note.name:
            return None
    if grader.version != note.version:
        raise InputError(f"The records were graded by {note.name} at {note.version}, and this is {grader.version}.")
    return grader


def _grade_again(path: Path, answers: Sequence[Answer], grader: Grader, check: GradeCheck) -> None:
    grades = grader.grade_all([Sample(answer.output, answer.gold, id=answer.id, split="test") for answer in answers])
    for number, (answer, grade) in enumerate(zip(answers, grades, strict=True), 1):
        if _has_timed_out(answer.grade, grade):
            check.timed_out += 1
        elif answer.grade != grade:
            check.faults.append(
                f"{path}, line {number} ({answer.id}): it has {answer.grade}, and {grader.name} gives {grade}."
            )


def _has_timed_out(stored: Grade | None, fresh: Grade) -> bool:
    """Says whether the grader ran out of time now or when the grade was stored, which depends on the machine."""
    if fresh.timed_out:
        return True
    return stored is not None and stored.timed_out and not stored.strict
