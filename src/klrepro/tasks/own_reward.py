"""Loads and calls a user's reward function."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from klrepro.util.digests import digest_of_value
from klrepro.util.errors import InputError, brief, unknown_name


async def call_own_reward(file: Path, name: str, offered: Mapping[str, Any]) -> float:
    """The function gets those of `offered` that it names. It returns a number, or as in verl a dict with 'score'."""
    function, wanted = _load(file, name, tuple(offered))
    try:
        result = function(**{key: offered[key] for key in wanted})
        result = await result if inspect.isawaitable(result) else result
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The reward {file}:{name} failed on {offered['output'][-200:]!r} ({brief(error)})."
        ) from error
    score = result.get("score") if isinstance(result, Mapping) else result
    score = score.item() if getattr(score, "shape", None) == () else score  # type: ignore[union-attr]
    if not (isinstance(score, Real) and math.isfinite(score)):
        raise InputError(f"The reward {file}:{name} returned {result!r:.80}, and should return a finite number.")
    return float(score)


@cache
def _load(file: Path, name: str, offered: tuple[str, ...]) -> tuple[Callable[..., Any], list[str]]:
    spec = importlib.util.spec_from_file_location(f"klrepro_reward_{digest_of_value(str(file))[:12]}", file)
    assert spec and spec.loader  # the name ends in .py
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not the loader's exec_module, whose cached bytecode can be older than the file that the record hashes.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"The reward's file {file} cannot be loaded ({brief(error)}).") from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"In {file}: {unknown_name('function', name, functions)}")
    parameters = inspect.signature(functions[name]).parameters
    for key, parameter in parameters.items():
        if key not in offered and parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL:
            raise InputError(f"The reward {file}:{name} takes '{key}'. Name its arguments among: {', '.join(offered)}.")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return functions[name], [key for key in offered if takes_all or key in parameters]
