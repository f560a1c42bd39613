"""Stored grades against their grader. One that runs code is run only if the user names it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from klrepro.recipe.schema import TASK_GRADERS
from klrepro.record.answers import Answer, read_answers
from klrepro.record.evaluations import find_evaluations
from klrepro.record.manifest import GraderNote
from klrepro.record.store import list_records
from klrepro.tasks.graders import GRADERS, find_grader
from klrepro.tasks.graders.base import Grader, Sample
from klrepro.tasks.problems import EVALUATED_SPLITS
from klrepro.util.errors import InputError


@dataclass(frozen=True)
class GradeCheck:
    faults: list[str]
    notes: list[str]
    has_graded_all: bool


def check_grades(folder: Path, allowed: str | None) -> GradeCheck:
    """`allowed` is 'code', or FILE.py:FUNCTION."""
    faults, unchecked = [], set()
    for path, note in _graded_files(folder):
        answers = read_answers(path)
        if not all(answer.grade for answer in answers):
            faults.append(f"{path}: an answer lacks its grade by {note.name}.")
        elif grader := _grader_for(note, allowed):
            faults += _differences(path, answers, grader)
        else:
            unchecked.add(note.name)
    notes = [
        f"The grades by {name} are taken as stored, under their checksums, since grading again would run somebody "
        f"else's code. To do that, pass --grader {name}."
        for name in sorted(unchecked)
    ]
    return GradeCheck(faults, notes, has_graded_all=not unchecked)


def grader_of_task(task: str | None, own: GraderNote | None) -> GraderNote | None:
    """`task` is an evaluation's, if that is not the study's own."""
    if task is None:
        return own
    return (
        GraderNote(name=TASK_GRADERS[task], version=GRADERS[TASK_GRADERS[task]].version)
        if task in TASK_GRADERS
        else None
    )


def _graded_files(folder: Path) -> Iterator[tuple[Path, GraderNote]]:
    note = None
    for record in list_records(folder):
        if note := record.read_manifest().grader:
            for event in record.history().evaluations:
                yield from ((record.answers_of(split, event), note) for split in EVALUATED_SPLITS)
    for stored in find_evaluations(folder):
        if of_task := grader_of_task(stored.read_note().task, note):
            yield stored.answers_file, of_task


def _grader_for(note: GraderNote, allowed: str | None) -> Grader | None:
    grader = GRADERS.get(note.name)
    if grader is None or grader.runs_code:
        grader = find_grader(allowed) if allowed else None
        if grader is None or grader.name != note.name:
            return None
    if grader.version != note.version:
        raise InputError(f"The records were graded by {note.name} at {note.version}, and this is {grader.version}.")
    return grader


def _differences(path: Path, answers: Sequence[Answer], grader: Grader) -> Iterator[str]:
    grades = grader.grade_all([Sample(answer.output, answer.gold, id=answer.id, split="test") for answer in answers])
    for number, (answer, grade) in enumerate(zip(answers, grades, strict=True), 1):
        if answer.grade != grade:
            yield f"{path}, line {number} ({answer.id}): it has {answer.grade}, and {grader.name} gives {grade}."
