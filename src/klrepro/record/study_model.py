"""Keeps a study on one commit of a hub model, however its branch moves."""

from collections.abc import Callable
from pathlib import Path

from klrepro.models.prepare import PreparedModel, prepare_model
from klrepro.recipe.schema import MINI_MODEL, Arithmetic, Model
from klrepro.record.store import find_records
from klrepro.util.files import read_json, write_json
from klrepro.util.locks import locked

_COMMITS = ".model-commits.json"


def prepare_study_model(
    model: Model, study_folder: Path, report: Callable[[str], None], arithmetic: Arithmetic | None = None
) -> PreparedModel:
    """The first job to ask resolves the revision. The commit goes with the study's folder."""
    if model.name == MINI_MODEL or model.local_folder():
        return prepare_model(model, report, arithmetic)
    note, asked = study_folder / _COMMITS, f"{model.name}@{model.revision}"
    with locked(note.with_suffix(".lock")):
        commits = read_json(note) if note.exists() else {}
        commit = _commit_in_records(model, study_folder) or commits.get(asked) or model.revision
        prepared = prepare_model(model.model_copy(update={"revision": commit}), report)
        if commits.get(asked) != prepared.revision:
            write_json(note, commits | {asked: prepared.revision})
    return prepared


def _commit_in_records(model: Model, study_folder: Path) -> str | None:
    """Records outrank the note, which a copy of the folder may lack."""
    for manifest in (record.read_manifest() for record in find_records(study_folder)):
        if (manifest.model.name, manifest.config["recipe"]["model"]["revision"]) == (model.name, model.revision):
            return manifest.model.revision
    return None
