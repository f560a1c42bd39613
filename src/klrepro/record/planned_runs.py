"""study.json: the runs that a study should have, so that one that is absent shows."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from klrepro.record import FORMAT
from klrepro.record.documents import read_document
from klrepro.util.errors import InputError
from klrepro.util.files import visible, write_json

STUDY_FILE = "study.json"


class PlannedRuns(BaseModel):
    format: int = FORMAT
    seeds: dict[str, list[int]] = {}
    """By arm, in the study's order."""
    not_run: dict[str, str] = {}
    """A sweep's arms that the machine could not run, and why."""
    shows_test: bool = False
    """The user has ended running.hide_test."""

    @property
    def runs(self) -> list[tuple[str, int]]:
        return [(arm, seed) for arm, seeds in self.seeds.items() for seed in seeds]


def read_planned_runs(study_folder: Path) -> PlannedRuns:
    path = study_folder / STUDY_FILE
    return read_document(path, PlannedRuns) if path.exists() else PlannedRuns()


def find_studies(folder: Path, required: bool = True) -> list[Path]:
    """The folder itself if it is a study's, or else the studies in it and one level further down."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a study's folder, such as results/mini.")
    for places in ([""], ["*/", "*/*/"]):
        patterns = [place + name for place in places for name in (STUDY_FILE, "summary.json")]
        if studies := sorted({path.parent for pattern in patterns for path in visible(folder, pattern)}):
            return studies
    if not required:
        return []
    raise InputError(f"{folder} holds no study: there is no {STUDY_FILE} or summary.json in it.")


def write_planned_runs(study_folder: Path, roster: PlannedRuns) -> None:
    write_json(study_folder / STUDY_FILE, roster.model_dump())


def hides_test(study_folder: Path, recipes: Iterable[Mapping[str, Any]]) -> bool:
    """`recipes` are those of its runs, as records hold them."""
    is_asked = any(recipe["running"].get("hide_test") for recipe in recipes)
    return is_asked and not read_planned_runs(study_folder).shows_test


def show_test(study_folder: Path) -> None:
    if (study_folder / STUDY_FILE).exists():
        write_planned_runs(study_folder, read_planned_runs(study_folder).model_copy(update={"shows_test": True}))
