"""Calls a user's reward or grader on an answer, and checks what it returns."""

import ast
import asyncio
import contextlib
import inspect
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from numbers import Real
from typing import Any

from klrepro.spec.lookup import LoadedFunction, OwnFunction, code_files
from klrepro.tasks.graders.base import Ending, Grade, Grader, Sample, as_json
from klrepro.tasks.thoughts import reply_of
from klrepro.util.errors import InputError, brief


class OwnFunctionError(InputError):
    """A user's function failed. Trying again would only repeat the failure."""


class OwnGrader(Grader):
    summary = "The study's own function grades the answers. If it gives one score, that stands for both."
    instruction = ""
    runs_code = True

    def __init__(self, function: OwnFunction) -> None:
        self.function = function
        self.name = f"{function.file.name}:{function.name}"
        self.version = f"sha256:{function.checksum('The grader')}"

    def read_gold(self, value: Any) -> str:
        if isinstance(value, list | dict):
            return as_json(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return str(value).strip()

    def grade(self, sample: Sample) -> Grade:
        return self.grade_all([sample])[0]

    def grade_all(self, samples: Sequence[Sample]) -> list[Grade]:
        async def together() -> list[Grade]:
            return await asyncio.gather(*map(self._grade, samples))

        with contextlib.redirect_stdout(sys.stderr):  # standard output is for --json
            if not _has_running_loop():
                return asyncio.run(together())
            with ThreadPoolExecutor(1) as pool:  # as in a notebook, whose thread has a loop already
                return pool.submit(asyncio.run, together()).result()

    def check_ready(self) -> None:
        check_loads("grader", self.function)

    async def _grade(self, sample: Sample) -> Grade:
        result = await _call("grader", self.function, sample, _decoded(sample.gold))
        scores = result if isinstance(result, Mapping) else {"strict": result}

        def is_met(*keys: str) -> bool:
            """The first of the keys that the function returned decides."""
            value = next((scores[key] for key in keys if key in scores), None)
            return _finite_number(value, f"The grader {self.name}", result) >= 1

        return Grade(
            strict=is_met("strict", "acc", "score", "lenient"),
            lenient=is_met("lenient", "strict", "acc", "score"),
            in_format="in_format" not in scores or is_met("in_format"),
        )


async def call_own_reward(function: OwnFunction, sample: Sample) -> tuple[float, dict[str, float]]:
    """The reward and its parts. The function returns a number, or as in verl a dict with 'score' and other numbers."""
    result = await _call("reward", function, sample)
    if isinstance(result, Mapping):
        return _finite_number(result.get("score"), f"The reward {function}", result), numbers_among(result)
    return _finite_number(result, f"The reward {function}", result), {}


def check_loads(kind: str, function: OwnFunction) -> None:
    """Loads a reward or a grader and checks its arguments, without calling it."""
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for --json
        _load(kind, function)


def ending_arguments(function: Callable[..., Any]) -> list[str]:
    """The fields of an answer's ending that a function names.

    `**kwargs` does not bring them, since a function may pass those on to one that takes only verl's arguments.
    """
    parameters = inspect.signature(function).parameters
    return [name for name in Ending._fields if name in parameters]


def ending_arguments_in_source(function: OwnFunction) -> list[str]:
    """The same, read from the function's definition, so that none of the user's code runs."""
    for file in code_files([function.file]):
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue  # loading it will say why
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function.name:
                parameters = [parameter.arg for parameter in node.args.args + node.args.kwonlyargs]
                return [name for name in Ending._fields if name in parameters]
    return []


def offered_for(sample: Sample, gold: object = None) -> dict[str, Any]:
    """The arguments that a function may name. verl's names are among them, so that a function for verl works too."""
    if gold is None:
        gold = sample.gold
    return {
        "output": sample.output,
        "reply": reply_of(sample.output),
        "gold": gold,
        "prompt": sample.prompt,
        "solution_str": sample.output,
        "ground_truth": gold,
        "data_source": sample.source,
        "extra_info": sample.info | {"id": sample.id, "split": sample.split},
    }


def numbers_among(parts: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that are finite numbers, which may be scalars of NumPy or torch."""
    numbers = {}
    for key, value in parts.items():
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, Real) and math.isfinite(number):
            numbers[str(key)] = float(number)
    return numbers


def _load(kind: str, function: OwnFunction) -> LoadedFunction:
    """Loads a reward or a grader. Only a reward may name the fields of an answer's ending."""
    of_every_answer = list(offered_for(Sample("", "")))
    if kind == "grader":
        return function.load(kind, of_every_answer)
    loaded = function.load(kind, [*of_every_answer, *Ending._fields])
    names = [name for name in loaded.argument_names if name in of_every_answer]
    return replace(loaded, argument_names=names + ending_arguments(loaded.function))


async def _call(kind: str, function: OwnFunction, sample: Sample, gold: object = None) -> Any:
    offered = offered_for(sample, gold)
    if sample.ending:
        offered |= sample.ending._asdict()
    call = _load(kind, function)
    try:
        result = call(offered)
        return await result if inspect.isawaitable(result) else result
    except (Exception, SystemExit) as error:
        raise OwnFunctionError(f"The {kind} {function} failed on {sample.output[-200:]!r} ({brief(error)}).") from error


def _finite_number(value: object, who: str, result: object) -> float:
    numbers = numbers_among({"value": value})
    if not numbers:
        raise OwnFunctionError(f"{who} returned {result!r:.80}, and should return a finite number.")
    return numbers["value"]


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _decoded(gold: str) -> object:
    """Turns a gold that was a list or an object in the user's file back into one."""
    if gold.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return json.loads(gold)
    return gold
