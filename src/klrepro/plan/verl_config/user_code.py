"""Looks, without running it, at Python code that a setting tells verl to load."""

import importlib.util
import os
import re
import symtable
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path
from typing import Any

from klrepro.moved import homes_of
from klrepro.util.errors import InputError, brief

# With any of these, only running the module tells what it defines.
_MAKES_NAMES = re.compile(r"import \*|\b(global|globals|exec|setattr|__getattr__)\b")


def check_defines(location: Any, name: Any, location_key: str, name_key: str) -> None:
    """`location` is as verl takes it: a file, with or without file://, or pkg:// and a module."""
    is_module = str(location).startswith("pkg://")
    text = str(location).removeprefix("pkg://").removeprefix("file://")
    file = _file_of(text.replace("/", ".")) if is_module else Path(text)
    if not location or file is None or not os.path.isfile(file):  # noqa: PTH113 (Path raises on a very long name)
        raise InputError(f"{location_key}: there is no {location!r}. Give a Python file's path, or pkg://MODULE.")
    if file.suffix != ".py":
        if is_module or file.suffix in all_suffixes():  # compiled, so there is no telling what it defines
            return
        raise InputError(f"{location_key}: verl loads only a file whose name ends in .py, and not {location!r}.")
    try:
        source = importlib.util.decode_source(file.read_bytes())
        module = symtable.symtable(source, str(file), "exec")
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{location_key}: {location} cannot be loaded ({brief(error)}).") from None
    names = module.get_identifiers()
    if str(name) not in names and not _MAKES_NAMES.search(source):
        functions = [child.get_name() for child in module.get_children() if child.get_name() in names]
        advice = f"Set {name_key} to one of: {', '.join(functions)}." if functions else "It defines no function."
        raise InputError(f"{location} does not define {name!r}. {advice}")


def _file_of(module: str) -> Path | None:
    """importlib.util.find_spec would import the packages around it."""
    top, *inner = next(iter(homes_of(module)), module).split(".")
    spec = (importlib.util.find_spec(top) or PathFinder.find_spec(top, ["."])) if top else None
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return Path(spec.origin) if spec and spec.origin else None
