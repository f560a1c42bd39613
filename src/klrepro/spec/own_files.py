"""A user's own files in a recipe: where they are, and their checksums. Records get their names, and no paths."""

import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from klrepro.spec.lookup import (
    OwnFunction,
    checksum_of_code,
    checksum_of_files,
    code_files,
    own_function,
    own_functions,
    with_their_imports,
)
from klrepro.spec.recipe import HUB, Data, Recipe
from klrepro.spec.reward_terms import parse_reward, write_reward
from klrepro.spec.tasks import TASKS
from klrepro.util.errors import InputError
from klrepro.util.files import write_atomically
from klrepro.util.paths import user_path

# No user's file takes these names. A task that is packaged later must leave a file of its name as it was.
_RESERVED_TASK_NAMES = ("gsm8k", "generated", "svamp")
_ABSOLUTE_PATH = re.compile(r"(?:file://|~)?(?:/[^/\n{}<>]+){2,}/?|~/[^\n]+")
_LONGEST_MODULE_NAME = 250  # a longer one is no file's
_INSTALLED = {"site-packages", "dist-packages"}
_NO_USERS_MODULES = {"", "klrepro", "verl", *sys.stdlib_module_names}  # a run records the versions of these
_NAMES_A_MODULE = re.compile(r"(?:external_lib|_target_|_class|_cls|_impl|_module)$")


Code = dict[str, Path]
"""Python files, by their paths from the folder in which they import each other."""


def anchored(assignments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute, from the folder of the file that names them. `assignments` have dotted keys."""
    settings = dict(assignments)
    weights = {key.removeprefix("reward."): settings.pop(key) for key in assignments if key.startswith("reward.")}
    if weights:
        settings["reward"] = " + ".join(f"{weight}*{name}" for name, weight in weights.items())
    if isinstance(settings.get("reward"), str):
        settings["reward"] = write_reward(parse_reward(settings["reward"]), lambda file: _absolute(file, folder))
    for key in ("data.source", "data.test_source"):
        source = settings.get(key)
        if isinstance(source, str) and not source.startswith(HUB):
            settings[key] = _absolute(source, folder)
    for key in ("data.grader", "advantage", "loss"):
        if function := own_function(str(settings.get(key))):
            settings[key] = f"{_absolute(function.file, folder)}:{function.name}"
    if folder == Path():
        return settings
    for key, value in assignments.items():
        is_code = key.startswith(("verl.", "+verl.")) and is_python_file(key, value)
        if is_code and (folder / user_path(value)).is_file():
            settings[key] = _absolute(value, folder)
    if str(settings.get("model.name")).startswith("."):
        settings["model.name"] = _absolute(settings["model.name"], folder)
    return settings


def own_algorithm(recipe: Recipe) -> dict[str, OwnFunction]:
    """The user's functions among the advantage and the loss, by those keys."""
    return own_functions({"advantage": recipe.advantage, "loss": recipe.loss})


def with_checksums(recipe: Recipe) -> Recipe:
    filled_in = {
        "data": identified(recipe.data),
        "reward_sha256": checksum_of_code(_reward_files(recipe), "reward"),
        "advantage_sha256": None,
        "loss_sha256": None,
        "verl_sha256": checksum_of_files(list(code_for_verl(recipe).values()), "verl"),
    }
    for key, function in own_algorithm(recipe).items():
        filled_in[f"{key}_sha256"] = function.checksum(key)
    return recipe.model_copy(update=filled_in)


def checksums_in(recipe: Recipe) -> dict[str, str | None]:
    """The checksum of each kind of a user's files, by the word for that kind."""
    return {
        "problems": recipe.data.sha256,
        "grader": recipe.data.grader_sha256,
        "reward": recipe.reward_sha256,
        "advantage": recipe.advantage_sha256,
        "loss": recipe.loss_sha256,
        "plug-ins": recipe.verl_sha256,
    }


def check_files_unchanged(recipe: Recipe) -> None:
    now = checksums_in(with_checksums(recipe))
    changed = [kind for kind, planned in checksums_in(recipe).items() if planned != now[kind]]
    if changed:
        raise InputError(
            f"A file of the {' and the '.join(changed)} has changed since the study was planned. "
            "Undo the edit, or write elsewhere with results=DIR."
        )


def own_code(recipe: Recipe) -> dict[str, Code]:
    """All the user's code that a run loads, by the words of `checksums_in`.

    A reward whose files have one name in two folders is left out, since no single folder can stand for them.
    """
    functions = own_algorithm(recipe) | own_functions({"grader": recipe.data.grader})
    code = {kind: code_of(function.file) for kind, function in functions.items()}
    of_the_reward = [item for file in _reward_files(recipe) for item in code_of(file).items()]
    if len(set(of_the_reward)) == len(dict(of_the_reward)):
        code["reward"] = dict(of_the_reward)
    code["plug-ins"] = code_for_verl(recipe)
    return {kind: files for kind, files in code.items() if files}


def code_of(file: Path) -> Code:
    """The file, and those beside it that it imports."""
    return {path.relative_to(file.parent).as_posix(): path for path in code_files([file])}


def copy_code(code: Code, folder: Path) -> None:
    for name, path in code.items():
        write_atomically(folder / name, path.read_bytes())


def identified(data: Data) -> Data:
    """Fills in the checksums, a packaged task's grader, and a name under which a file cannot pass for such a task."""
    if data.test_source and not data.source:
        raise InputError("data.test_source goes with data.source, which holds the training problems.")
    name = data.name
    grader = data.grader
    if data.source and name in _RESERVED_TASK_NAMES:
        name = _name_of_source(data.source)
    if not data.source and name in TASKS and grader == "number":
        grader = TASKS[name].grader
    own_grader = own_function(grader)
    return data.model_copy(
        update={
            "name": name,
            "grader": grader,
            "sha256": checksum_of_files(list(_source_files(data).values()), "data.source"),
            "grader_sha256": own_grader.checksum("data.grader") if own_grader else None,
        }
    )


def public_recipe(recipe: Recipe, shorten: Callable[[Path], str] = lambda path: path.name) -> Recipe:
    """The recipe as a record holds it, without any path of this machine."""
    return recipe.model_copy(
        update={
            "model": recipe.model.model_copy(update={"name": recipe.model.public_name()}),
            "data": public_data(recipe.data, shorten),
            "reward": write_reward(parse_reward(recipe.reward), shorten),
            **{key: f"{shorten(own.file)}:{own.name}" for key, own in own_algorithm(recipe).items()},
            "parameters": without_paths(recipe.parameters),
            "verl": without_paths(recipe.verl),
        }
    )


def public_data(data: Data, shorten: Callable[[Path], str] = lambda path: path.name) -> Data:
    public = {key: shorten(file) for key, file in _source_files(data).items()}
    if grader := own_function(data.grader):
        public["grader"] = f"{shorten(grader.file)}:{grader.name}"
    return data.model_copy(update=public)


def is_absolute_path(value: object) -> bool:
    return isinstance(value, str) and bool(_ABSOLUTE_PATH.fullmatch(value))


def without_paths(value: Any, is_private: Callable[[Any], bool] = is_absolute_path) -> Any:
    """Replaces each path in a nested value by its name."""
    if isinstance(value, Mapping):
        return {key: without_paths(item, is_private) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, is_private) for item in value]
    return Path(value).name if is_private(value) else value


def names_code_for_verl(recipe: Recipe) -> bool:
    """Tells whether a `verl.` setting names a Python file or a module, be it the user's or an installed one."""
    return bool(_scripts_for_verl(recipe) or _modules_named_in(recipe))


def code_for_verl(recipe: Recipe) -> Code:
    """The user's files that verl loads, by their paths or as modules, and all that those import."""
    code = {}
    for folder, files in _starts_for_verl(recipe):
        for path in with_their_imports(files, folder):
            name = path.relative_to(folder).as_posix()
            if name in code and code[name].resolve() != path.resolve():  # a namesake must be checksummed too
                name = f"other-{len(code)}/{name}"
            code[name] = path
    return dict(sorted(code.items()))


def modules_for_verl(recipe: Recipe) -> dict[str, Path]:
    """The user's modules and packages that verl will import by name, by their names in a folder on Python's path."""
    scripts = _scripts_for_verl(recipe)
    modules = {}
    for folder, files in _starts_for_verl(recipe):
        for path in with_their_imports(files, folder):
            if path not in scripts:
                top = path.relative_to(folder).parts[0]
                modules[top] = folder / top
    return modules


def module_folders() -> list[Path]:
    """Where a run looks for a user's module before it turns to what is installed, in that order."""
    on_the_path = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return [*on_the_path, Path()]


def _starts_for_verl(recipe: Recipe) -> list[tuple[Path, list[Path]]]:
    """The user's files that verl loads itself, each list with the folder from which its files import others."""
    starts = []
    for top in _top_modules(os.environ.get("VERL_USE_EXTERNAL_MODULES", "").split(",")):
        starts.append((Path(), _files_of_module(top, Path())))
    for top in _top_modules(_modules_named_in(recipe)):
        if folder := _folder_of_module(top):
            starts.append((folder, _files_of_module(top, folder)))
    for script in _scripts_for_verl(recipe):
        if os.path.isfile(script):  # noqa: PTH113 (Path raises on a very long name)
            starts.append((script.parent, [script]))
    return starts


def _scripts_for_verl(recipe: Recipe) -> list[Path]:
    return [Path(value.removeprefix("file://")) for key, value in recipe.verl.items() if is_python_file(key, value)]


def _modules_named_in(recipe: Recipe) -> list[str]:
    names = []
    for key, value in recipe.verl.items():
        if value and (_NAMES_A_MODULE.search(key) or str(value).startswith("pkg://")):
            listed = value if isinstance(value, list) else [value]
            names += [str(name).removeprefix("pkg://") for name in listed]
    return names


def _top_modules(names: list[str]) -> list[str]:
    tops = {re.split(r"[./]", name.strip())[0] for name in names}
    return sorted(top for top in tops - _NO_USERS_MODULES if len(top) < _LONGEST_MODULE_NAME)


def _folder_of_module(top: str) -> Path | None:
    """The folder that holds a user's module, which may be an editable install. An installed one gives None."""
    for folder in module_folders():
        if _files_of_module(top, folder):
            return folder if _INSTALLED.isdisjoint(folder.parts) else None
    spec = importlib.util.find_spec(top)
    if spec is None or spec.origin is None or not _INSTALLED.isdisjoint(Path(spec.origin).parts):
        return None
    is_a_package = spec.submodule_search_locations is not None
    return Path(spec.origin).parent.parent if is_a_package else Path(spec.origin).parent


def _files_of_module(top: str, folder: Path) -> list[Path]:
    candidates = [folder / f"{top}.py", *sorted((folder / top).rglob("*.py"))]
    return [path for path in candidates if path.is_file()]


def _reward_files(recipe: Recipe) -> list[Path]:
    return [term.file for term in parse_reward(recipe.reward) if term.file]


def _source_files(data: Data) -> dict[str, Path]:
    """The sources that are files and not on the hub, by their keys."""
    sources = {"source": data.source, "test_source": data.test_source}
    return {key: Path(source) for key, source in sources.items() if source and not source.startswith(HUB)}


def _name_of_source(source: str) -> str:
    if source.startswith(HUB):
        source = re.sub(r"@[^:]*", "", source.removeprefix(HUB))
    name = re.sub(r"\W+", "-", Path(source).name.partition(".")[0]).strip("-") or "data"
    return f"own-{name}" if name in _RESERVED_TASK_NAMES else name


def is_python_file(key: str, value: object) -> bool:
    return key.endswith(".path") and isinstance(value, str) and value.endswith(".py")


def _absolute(path: str | Path, folder: Path) -> str:
    return str((folder / user_path(str(path))).absolute())
