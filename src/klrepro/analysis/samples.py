"""Finds the id, the output and the gold in the rows of a user's file."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from klrepro.analysis.columns import (
    EITHER,
    MISSING,
    USUAL_NAMES,
    Columns,
    absence,
    ambiguity,
    cell,
    disagreement,
    present,
)
from klrepro.util.errors import InputError
from klrepro.util.tables import Row, read_rows

_WANTED = "the columns output and gold, or those that --output-column and --gold-column name"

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


@dataclass(frozen=True)
class AnswerFile:
    samples: list[Sample]
    columns: dict[str, str | None]
    """The names that were read as the output, the gold and the id."""


def read_samples(path: Path) -> list[Sample]:
    return read_answer_file(path, Columns()).samples


def read_answer_file(path: Path, columns: Columns, *, has_all: bool = True) -> AnswerFile:
    """Without `has_all`, a named column that this file lacks is taken to be another file's."""
    rows = [row for row in read_rows(path, columns.is_header, _WANTED) if any(map(_is_filled, row.values.values()))]
    if not rows:
        raise InputError(f"{path} has no rows. It should have {_WANTED}.")
    names = _find_columns(rows, columns, has_all)
    answers, logged = [], set()
    for row in rows:
        output, gold = (_name_in(row, role, names[role]) for role in ("output", "gold"))
        id, outputs = _id(row, names["id"]), _outputs(row, output)
        if {str(id or "").lower(), outputs[0].lower()} - {""} in _TOTALS:
            raise InputError(f"{row.place}: this looks like a row of totals, not an answer. Remove it.")
        if "resps" in row.values and row.values.keys() & {"filter", "filtered_resps"}:
            if (id, *outputs) in logged:  # the harness logs a problem once for each filter
                continue
            logged.add((id, *outputs))
        answers.append((id, outputs, _gold(row, gold), row.place))
    has_lists = any(len(outputs) > 1 for _, outputs, _, _ in answers)  # then a row's number ties its samples together
    samples = [
        Sample(number if id is None and has_lists else id, output, gold, place)
        for number, (id, outputs, gold, place) in enumerate(answers)
        for output in outputs
    ]
    names["id"] = names["id"] or ["input"] * any(isinstance(row.values.get("input"), str) for row in rows)
    return AnswerFile(samples, {role: next(iter(found), None) for role, found in names.items()})


def _find_columns(rows: Sequence[Row], columns: Columns, has_all: bool) -> dict[str, list[str]]:
    """For each role, the columns that may be read. Several are left only if they say the same."""
    named = {role: name for role in USUAL_NAMES if (name := columns.named(role)) is not None}
    for role, name in list(named.items()):
        if not present(rows, [name]):
            if has_all:
                raise absence(rows[0], role, name)
            del named[role]
    if "output" in named and named["output"] == named.get("gold"):
        raise InputError(f"'{named['output']}' cannot be both the output and the gold.")
    free = {
        role: [name for name in present(rows, usual) if name not in named.values()]
        for role, usual in USUAL_NAMES.items()
    }
    found = free | {role: [name] for role, name in named.items()}
    if present(rows, [EITHER]) and EITHER not in named.values():
        if "gold" not in named and found["gold"] in ([], ["label"]):  # a label is as often a mark of right or wrong
            found["gold"].append(EITHER)
        elif "output" not in named and disagreement(rows, [found["gold"][0], EITHER], _gold):
            found["output"].append(EITHER)
    for role, read in (("output", _outputs), ("gold", _gold)):
        if row := disagreement(rows, found[role], read):
            raise ambiguity(row, role, found[role])
    groups = [[_id(row, [name]) for row in rows] for name in found["id"]] if len(found["id"]) > 1 else []
    groups = [ids for ids in groups if None not in ids]
    if any(len(set(ids)) != len(set(zip(*groups, strict=True))) for ids in groups):
        raise ambiguity(rows[0], "id", found["id"])
    return found


def _is_filled(value: Any) -> bool:
    return value not in (None, "")


def _name_in(row: Row, role: str, names: Sequence[str]) -> str:
    for name in names:
        if cell(row, name) is not MISSING:
            return name
    raise absence(row, role, names[0] if names else role)


def _unwrapped(value: Any) -> Any:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def _text(row: Row, name: str, value: Any) -> str:
    value = _unwrapped(value)
    if isinstance(value, list) and value:
        raise InputError(f"{row.place}: '{name}' holds {len(value)} values, and should hold one.")
    if type(value) in (int, float, Decimal) and Decimal(value).is_finite():
        return _plain(Decimal(str(value)))
    if not isinstance(value, str):
        found = "empty" if value is None else f"not text or a number: {str(value)[:40]}"
        raise InputError(f"{row.place}: '{name}' is {found}.")
    return value


def _outputs(row: Row, name: str) -> list[str]:
    """A list holds several samples."""
    value = _unwrapped(cell(row, name))
    return [_text(row, name, each) for each in (value if isinstance(value, list) and value else [value])]


def _gold(row: Row, name: str) -> str:
    """As GSM8K writes it. A whole worked solution gives the number after its ####."""
    given = _text(row, name, cell(row, name)).rpartition("####")[2].strip()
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


def _id(row: Row, names: Sequence[str]) -> str | int | None:
    """verl's dumps have only random ids, so there the prompt stands for one."""
    for name in names:
        if (value := cell(row, name)) is not MISSING and _is_filled(value):
            return value if type(value) is int else re.sub(r"^(\d+)\.0$", r"\1", _text(row, name, value).strip())
    prompt = row.values.get("input")
    if isinstance(prompt, str):
        return "prompt-" + hashlib.sha256(prompt.encode(errors="backslashreplace")).hexdigest()[:12]
    return None
