"""A study's folder: the runs that it should have, and those that it has."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from klrepro.record import FORMAT
from klrepro.record.documents import read_document
from klrepro.record.events import StartEvent
from klrepro.record.history import History
from klrepro.record.manifest import Manifest
from klrepro.record.store import MANIFEST, RunRecord
from klrepro.spec.recipe import Recipe
from klrepro.util.cores import usable_cores
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value, visible, write_json
from klrepro.util.paths import run_folder

STUDY_FILE = "study.json"
SUMMARY = "summary.json"
FINDING = "finding.txt"

_STARTED_AS = ("run_id", "arm", "seed", "protocol_hash", "scorer_version")
_WORTH_PROCESSES_BYTES = 10**7  # of compressed answers, which is a few seconds of work

_Result = TypeVar("_Result")


class PlannedRuns(BaseModel):
    """The content of study.json."""

    format: int = FORMAT
    seeds: dict[str, list[int]] = {}
    """Each arm's seeds, in the study's order."""
    not_run: dict[str, str] = {}
    """A sweep's arms that the machine could not run, and why."""
    shows_test: bool = False
    """Whether the user has ended running.hide_test."""

    @property
    def runs(self) -> list[tuple[str, int]]:
        runs = []
        for arm, seeds in self.seeds.items():
            runs += [(arm, seed) for seed in seeds]
        return runs


def find_studies(folder: Path, required: bool = True) -> list[Path]:
    """The folder itself if it is a study's, or else the studies in it and one level further down."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a study's folder, such as results/mini.")
    studies = _studies_at(folder, "") or (_studies_at(folder, "*/") | _studies_at(folder, "*/*/"))
    if required and not studies:
        raise InputError(f"{folder} holds no study: there is no {STUDY_FILE} or summary.json in it.")
    return sorted(studies)


def read_planned_runs(study_folder: Path) -> PlannedRuns:
    path = study_folder / STUDY_FILE
    return read_document(path, PlannedRuns) if path.exists() else PlannedRuns()


def write_planned_runs(study_folder: Path, planned: PlannedRuns) -> None:
    write_json(study_folder / STUDY_FILE, planned.model_dump())


def hides_test(study_folder: Path, recipes: Iterable[Recipe]) -> bool:
    """Whether one of the recipes of a study's runs hides the test scores, and the user has not ended that."""
    is_asked = any(recipe.running.hide_test for recipe in recipes)
    return is_asked and not read_planned_runs(study_folder).shows_test


def show_test(study_folder: Path) -> None:
    if (study_folder / STUDY_FILE).exists():
        write_planned_runs(study_folder, read_planned_runs(study_folder).model_copy(update={"shows_test": True}))


def find_records(study_folder: Path) -> list[RunRecord]:
    """The study's records. A run that is misplaced or a copy is refused, since it would count as one more seed."""
    records = list_records(study_folder)
    faults = list(identity_faults({record.folder: record.read_manifest() for record in records}))
    if faults:
        raise InputError(f"{faults[0]} Restore it, or move it out of {study_folder}.")
    return records


def list_records(study_folder: Path) -> list[RunRecord]:
    """Lists whatever looks like a record, without reading it."""
    manifests = sorted(study_folder.glob(str(run_folder("*", "*") / MANIFEST)))
    return [RunRecord(path.parent) for path in manifests]


def for_each_run(read: Callable[[RunRecord], _Result], records: Sequence[RunRecord]) -> list[_Result]:
    """Calls `read` on each record, and returns the results in order. A large study is read by several processes.

    Those are forks, since spawning would import the caller's script again. Only Linux forks safely.
    """
    if sum(map(_answer_bytes, records)) < _WORTH_PROCESSES_BYTES or sys.platform != "linux":
        return list(map(read, records))
    workers = min(len(records), usable_cores())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(read, records))


def identity_faults(manifests: Mapping[Path, Manifest]) -> Iterator[str]:
    """Names the runs that are in another run's folder, or are copies. `manifests` are one study's, by folder."""
    owners: dict[tuple[str, str], Path] = {}
    for folder, manifest in manifests.items():
        if folder.parts[-2:] != run_folder(manifest.arm, manifest.seed).parts:
            yield f"{folder}: it is the run {manifest.arm}, seed {manifest.seed}, in another run's folder."
            continue
        marks = {"run_id": manifest.run_id}
        if manifest.seconds is not None:  # even a run that repeats bit for bit has timings of its own
            marks["files"] = digest_of_value(manifest.files)
        for name, value in marks.items():
            owner = owners.setdefault((name, value), folder)
            if owner != folder:
                yield f"{folder} has the same {name} as {owner}, so one is a copy."


def start_event(manifest: Manifest) -> StartEvent:
    return StartEvent(step=0, **manifest.model_dump(include=set(_STARTED_AS)))


def start_faults(manifest: Manifest, history: History) -> Iterator[str]:
    """Says where the manifest contradicts what the start event says of its run."""
    start = history.last(StartEvent)
    if start is None:
        return
    for key, then in start.model_dump(include=set(_STARTED_AS), exclude_unset=True).items():
        now = getattr(manifest, key)
        if then != now:
            yield f"its {key} is {now}, and the run started with {then}."


def _studies_at(folder: Path, depth: str) -> set[Path]:
    markers = [*visible(folder, depth + STUDY_FILE), *visible(folder, depth + "summary.json")]
    return {path.parent for path in markers}


def _answer_bytes(record: RunRecord) -> int:
    return sum(path.stat().st_size for path in record.folder.glob("answers/*.gz"))
