"""Finds what a recipe names: an entry of one of our tables by NAME, or a user's function by FILE.py:FUNCTION.

A user's function is given the arguments that it names. Its checksum covers its file and the files beside it that it
imports, so that an edit to any of them makes another recipe.
"""

import ast
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from klrepro.util.errors import InputError, brief, unknown_name
from klrepro.util.files import digest_of_file, digest_of_value
from klrepro.util.paths import user_path
from klrepro.util.tables import check_size

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class LoadedFunction:
    function: Callable[..., Any]
    argument_names: Sequence[str]

    def __call__(self, offered: Mapping[str, object]) -> Any:
        """Calls the function with those of the offered arguments that it names."""
        return self.function(**{name: offered[name] for name in self.argument_names})


class OwnFunction(NamedTuple):
    """A function in a user's file. Nothing in the file runs until it is loaded."""

    file: Path
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def checksum(self, key: str) -> str | None:
        """The checksum of its code. An error names `key` as the setting at fault."""
        return checksum_of_code([self.file], key)

    def load(self, kind: str, offered: Iterable[str]) -> LoadedFunction:
        """Runs the file, once in a process. A function that needs an argument which is not offered is refused."""
        return _load(self, kind, tuple(offered))


def find(kind: str, reference: str, table: Mapping[str, _Entry]) -> _Entry | OwnFunction:
    """Resolves NAME or FILE.py:FUNCTION. `kind` is the word for it in messages, such as 'grader'."""
    return own_function(reference) or find_packaged(kind, reference, table)


def find_packaged(
    kind: str, name: str, table: Mapping[str, _Entry], advice: str = "Your own is FILE.py:FUNCTION."
) -> _Entry:
    if name not in table:
        raise InputError(f"{unknown_name(kind, name, table)} {advice}")
    return table[name]


def own_function(reference: str) -> OwnFunction | None:
    """Parses FILE.py:FUNCTION. Any other text gives None."""
    match = re.fullmatch(r"(.+\.py):(\w+)", reference)
    return OwnFunction(user_path(match[1]), match[2]) if match else None


def own_functions(references: Mapping[str, str | None]) -> dict[str, OwnFunction]:
    """Keeps the references that are FILE.py:FUNCTION, by their keys."""
    parsed = {key: own_function(reference or "") for key, reference in references.items()}
    return {key: function for key, function in parsed.items() if function}


def checksum_of_code(files: Sequence[Path], key: str) -> str | None:
    return checksum_of_files(code_files(files), key)


def checksum_of_files(files: Sequence[Path], key: str) -> str | None:
    """One file gives its own SHA-256, several give the digest of theirs, and none gives None."""
    try:
        for file in files:
            check_size(file, file.stat().st_size)
        digests = [digest_of_file(file) for file in files]
    except OSError as error:
        raise InputError(f"{key}: could not read {error.filename}: {error.strerror}.") from None
    if not digests:
        return None
    return digests[0] if len(digests) == 1 else digest_of_value(digests)


def code_files(files: Sequence[Path]) -> list[Path]:
    """The files, followed by those beside each that it imports, directly or not."""
    covered = list(files)
    for file in files:
        covered += [path for path in with_their_imports([file], file.parent) if path not in covered]
    return covered


def with_their_imports(files: Sequence[Path], folder: Path) -> list[Path]:
    """The files, followed by all that they import from `folder`. The order is part of stored checksums."""
    covered = list(files)
    waiting = list(files)
    while waiting:
        new = [path for path in _imported_by(waiting.pop(), folder) if path not in covered]
        covered += new
        waiting += new
    return covered


def check_helpers_differ(files: Sequence[Path]) -> None:
    """Refuses two helper modules of one name. Python keeps only one, so the second function would get the first's."""
    first_by_name: dict[Path, Path] = {}
    for file in files:
        for helper in code_files([file])[1:]:
            first = first_by_name.setdefault(helper.relative_to(file.parent), helper)
            if digest_of_file(first) != digest_of_file(helper):
                raise InputError(f"{first} and {helper} are imported by one name, and differ. Rename one of them.")


def _imported_by(file: Path, folder: Path) -> list[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []  # loading it will say why
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    candidates = []
    for name in sorted({module.partition(".")[0] for module in modules}):
        candidates += [folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))]
    return [path for path in candidates if path.is_file()]


@functools.cache
def _load(reference: OwnFunction, kind: str, offered: tuple[str, ...]) -> LoadedFunction:
    module = _run_file(reference.file, kind)
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if reference.name not in functions:
        raise InputError(f"In {reference.file}: {unknown_name('function', reference.name, functions)}")
    function = functions[reference.name]
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
        if is_required and name not in offered:
            raise InputError(f"The {kind} {reference} takes '{name}'. Name its arguments among: {', '.join(offered)}.")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return LoadedFunction(function, [name for name in offered if takes_all or name in parameters])


def _run_file(file: Path, kind: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"klrepro_own_{digest_of_value(str(file))[:12]}", file)
    assert spec  # the name ends in .py
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that no file beside it takes the place of a library
    try:
        # Not the loader's exec_module, whose cached bytecode can be older than the file that the record hashes.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"The {kind}'s file {file} cannot be loaded ({brief(error)}).") from error
    return module
