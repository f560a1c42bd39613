"""Finds the id, the output and the gold in the rows of a user's file."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from klrepro.util.errors import InputError
from klrepro.util.tables import Row, read_rows

# The first that a row has is taken. `resps`, `target` and `doc_id` are lm-evaluation-harness's; `gts` is verl's.
_OUTPUTS = ("output", "resps", "response", "completion")
_GOLDS = ("gold", "gts", "ground_truth", "target")
_IDS = ("id", "doc_id")
_WANTED = "the columns output and gold (or gts)"

_GROUPING = r"[, \u00a0\u202f]"
_WHOLE_PART = rf"[1-9]\d{{0,2}}(?:{_GROUPING}\d{{3}})+|\d+|(?=\.\d)"
_NUMBER = re.compile(rf"-?(?:{_WHOLE_PART})(?:\.\d+)?(?:[eE][-+]?\d\d?)?", re.ASCII)
_MAX_GOLD_LENGTH = 40
_TOTALS = ({"total"}, {"sum"}, {"mean"}, {"average"})


@dataclass(frozen=True)
class Sample:
    id: str | int | None
    output: str
    gold: str
    place: str


def read_samples(path: Path) -> list[Sample]:
    samples, filtered = [], set()
    for row in read_rows(path, _has_both, _WANTED):
        if all(value in (None, "") for value in row.values.values()):
            continue
        sample = Sample(_id(row), _output(row), _gold(row), row.place)
        if {str(sample.id or "").lower(), sample.output.lower()} - {""} in _TOTALS:
            raise InputError(f"{row.place}: this looks like a row of totals, not an answer. Remove it.")
        if "filter" in row.values and "resps" in row.values:  # the harness logs an answer once for each filter
            if (sample.id, sample.output) in filtered:
                continue
            filtered.add((sample.id, sample.output))
        samples.append(sample)
    if not samples:
        raise InputError(f"{path} has no rows. It should have {_WANTED}.")
    return samples


def _has_both(names: Collection[str]) -> bool:
    return all(any(name in names for name in choices) for choices in (_OUTPUTS, _GOLDS))


def _field(row: Row, choices: tuple[str, ...]) -> Any:
    name = next((name for name in choices if name in row.values), None)
    if name is None:
        raise InputError(f"{row.place}: there is no '{choices[0]}'. The row has: {', '.join(row.values)[:200]}.")
    value = row.values[name]
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list) and value:
        raise InputError(f"{row.place}: '{name}' holds {len(value)} values. Give each answer a row of its own.")
    if type(value) in (int, float, Decimal) and Decimal(value).is_finite():
        return _plain(Decimal(str(value)))
    if not isinstance(value, str):
        found = "empty" if value is None else f"not text or a number: {str(value)[:40]}"
        raise InputError(f"{row.place}: '{name}' is {found}.")
    return value


def _output(row: Row) -> str:
    return str(_field(row, _OUTPUTS))


def _gold(row: Row) -> str:
    """As GSM8K writes it. A whole worked solution gives the number after its ####."""
    given = _field(row, _GOLDS).rpartition("####")[2].strip()
    text = given.replace("\N{MINUS SIGN}", "-").replace("$", "", 1).removeprefix("'").removeprefix("+")
    if not (0 < len(text) <= _MAX_GOLD_LENGTH and _NUMBER.fullmatch(text)):
        raise InputError(f"{row.place}: the gold {given[:50]!r} is not a number. Write it as 1234, 1,234 or 12.5.")
    if row.dot_may_group and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        raise InputError(
            f"{row.place}: the gold {given} may have a thousands or a decimal point. Write 1234 or 1.2340."
        )
    return _plain(Decimal(re.sub(_GROUPING, "", text)))


def _plain(number: Decimal) -> str:
    """18.0 is 18: that is how a column of floats holds it, and the strict rule compares text."""
    text = format(number, "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _id(row: Row) -> str | int | None:
    """verl's dumps have only random ids, so there the prompt stands for one."""
    name = next((name for name in _IDS if row.values.get(name) not in (None, "")), None)
    if name:
        value = row.values[name]
        return value if type(value) is int else re.sub(r"^(\d+)\.0$", r"\1", _field(row, (name,)).strip())
    prompt = row.values.get("input")
    if isinstance(prompt, str):
        return "prompt-" + hashlib.sha256(prompt.encode(errors="backslashreplace")).hexdigest()[:12]
    return None
