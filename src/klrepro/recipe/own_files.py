"""A user's own files in a recipe: where they are, and their checksums. Records get their names, and no paths."""

import ast
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from klrepro.recipe.reward_terms import parse_reward, write_reward
from klrepro.recipe.schema import HUB, PACKAGED_TASKS, TASK_GRADERS, Data, Recipe
from klrepro.util.digests import digest_of_file, digest_of_value
from klrepro.util.errors import InputError
from klrepro.util.paths import user_path
from klrepro.util.tables import check_size

_SOURCES = ("source", "test_source")


def anchored(assignments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute, from the folder of the file that names them. `assignments` have dotted keys."""
    found = dict(assignments)
    if weights := {key: found.pop(key) for key in assignments if key.startswith("reward.")}:
        found["reward"] = " + ".join(f"{weight}*{key.removeprefix('reward.')}" for key, weight in weights.items())
    if isinstance(reward := found.get("reward"), str):
        found["reward"] = write_reward(parse_reward(reward), lambda file: _absolute(str(file), folder))
    for key in (f"data.{name}" for name in _SOURCES):
        if isinstance(source := found.get(key), str) and not source.startswith(HUB):
            found[key] = _absolute(source, folder)
    if own := own_function(str(found.get("data.grader"))):
        found["data.grader"] = f"{_absolute(str(own[0]), folder)}:{own[1]}"
    if folder != Path() and str(found.get("model.name")).startswith("."):
        found["model.name"] = _absolute(found["model.name"], folder)
    return found


def with_checksums(recipe: Recipe) -> Recipe:
    files = [term.file for term in parse_reward(recipe.reward) if term.file]
    return recipe.model_copy(
        update={"data": identified(recipe.data), "reward_sha256": checksum_of_code(files, "reward")}
    )


def identified(data: Data) -> Data:
    """With the checksum of its files, and a name under which it cannot pass for a packaged task."""
    if data.test_source and not data.source:
        raise InputError("data.test_source goes with data.source, which holds the training problems.")
    sources = [source for source in (data.source, data.test_source) if source and not source.startswith(HUB)]
    name = data.name
    if data.source and name in PACKAGED_TASKS:
        unpinned = re.sub(r"@[^:]*", "", data.source[len(HUB) :]) if data.source.startswith(HUB) else data.source
        name = re.sub(r"\W+", "-", Path(unpinned).name.partition(".")[0]).strip("-") or "data"
        name = "own-" * (name in PACKAGED_TASKS) + name
    grader = TASK_GRADERS.get(name, data.grader) if data.grader == "number" and not data.source else data.grader
    own = own_function(grader)
    checksums = {
        "sha256": _checksum(list(map(Path, sources)), "data.source"),
        "grader_sha256": checksum_of_code([own[0]], "data.grader") if own else None,
    }
    return data.model_copy(update={"name": name, "grader": grader} | checksums)


def own_function(text: str) -> tuple[Path, str] | None:
    """The two parts of FILE.py:FUNCTION."""
    found = re.fullmatch(r"(.+\.py):(\w+)", text)
    return (user_path(found[1]), found[2]) if found else None


def checksum_of_code(files: list[Path], key: str) -> str | None:
    return _checksum(code_files(files), key)


def code_files(files: list[Path]) -> list[Path]:
    """With the files beside each that it imports, and that those import."""
    covered = list(files)
    for first in files:
        waiting = [first]
        while waiting:
            new = [path for path in _imported_by(waiting.pop(), first.parent) if path not in covered]
            covered += new
            waiting += new
    return covered


def _imported_by(file: Path, folder: Path) -> list[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return []  # loading it will say why
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    names = sorted({module.partition(".")[0] for module in modules})
    places = (path for name in names for path in (folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))))
    return [path for path in places if path.is_file()]


def _file_name(path: Path) -> str:
    return path.name


def public_data(data: Data, shorten: Callable[[Path], str] = _file_name) -> Data:
    sources = {key: source for key in _SOURCES if (source := getattr(data, key)) and not source.startswith(HUB)}
    public = {key: shorten(Path(source)) for key, source in sources.items()}
    if own := own_function(data.grader):
        public["grader"] = f"{shorten(own[0])}:{own[1]}"
    return data.model_copy(update=public)


def public_recipe(recipe: Recipe, shorten: Callable[[Path], str] = _file_name) -> Recipe:
    return recipe.model_copy(
        update={
            "model": recipe.model.model_copy(update={"name": recipe.model.public_name()}),
            "data": public_data(recipe.data, shorten),
            "reward": write_reward(parse_reward(recipe.reward), shorten),
        }
    )


def _absolute(path: str, folder: Path) -> str:
    return str((folder / user_path(path)).absolute())


def _checksum(files: list[Path], key: str) -> str | None:
    try:
        for file in files:
            check_size(file, file.stat().st_size)
        digests = [digest_of_file(file) for file in files]
    except OSError as error:
        raise InputError(f"{key}: could not read {error.filename}: {error.strerror}.") from None
    return digest_of_value(digests) if len(digests) > 1 else next(iter(digests), None)
