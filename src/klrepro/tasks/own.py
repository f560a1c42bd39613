"""A user's own problems, from a file or from the hub. What would distort a result is left out, and named."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from klrepro.recipe.schema import HUB, Data, hub_source
from klrepro.tasks.problems import Problem, Splits
from klrepro.tasks.prompts import asked_with, fields_of
from klrepro.util.errors import InputError, brief, unknown_name
from klrepro.util.hub import how_to_get_access
from klrepro.util.tables import Row, column_name, read_rows

_NUMBER = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?([eE][+-]?\d\d?)?", re.ASCII)
_GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_MAX_NAMED = 5


@dataclass
class OwnProblems:
    training: list[Problem] = field(default_factory=list)
    """Until the splits are made, an id is the row's place."""
    test: list[Problem] | None = None
    """None if it has no source of its own."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Places, by the reason."""

    @property
    def notes(self) -> list[str]:
        return [
            f"Left out, {reason}: {len(places):,} ({'; '.join(places[:_MAX_NAMED])}"
            f"{'; ...' * (len(places) > _MAX_NAMED)})."
            for reason, places in self.left_out.items()
        ]


@functools.cache  # `data` holds its files' checksum
def read_own(data: Data) -> OwnProblems:
    found, seen = OwnProblems(), dict[str, Problem]()
    source, test_source = str(data.source), data.test_source
    test_rows = _rows(test_source or source, "test", data) if test_source or source.startswith(HUB) else None
    if test_rows is not None:  # first, so that a problem which is in both stays a test problem
        found.test = list(_problems(test_rows, data, seen, found))
    found.training = list(_problems(_rows(source, "train", data) or (), data, seen, found))
    return found


def own_splits(data: Data) -> Splits:
    """Dev is the end of the source. Without test problems of its own, those come after dev."""
    found = read_own(data)
    rest, test = found.training, found.test
    needed = {"data.shots": data.shots, "data.train": data.train, "data.dev": data.dev}
    needed |= {"data.test": data.test} if test is None else {}
    if sum(needed.values()) > len(rest):
        asked = ", ".join(f"{key}={count}" for key, count in needed.items() if count)
        raise _too_few(f"{data.source} has {len(rest):,} usable problems, too few for {asked}.", found)
    if test is None:
        rest, test = rest[: -data.test], rest[-data.test :]
    elif data.test > len(test):
        raise _too_few(f"data.test can be at most {len(test):,}, the usable test problems of {data.name}.", found)
    splits = {"train": rest[: -data.dev], "dev": rest[-data.dev :], "test": test}
    return {split: numbered(problems, f"{data.name}-{split}") for split, problems in splits.items()}


def numbered(problems: Iterable[Problem], prefix: str) -> list[Problem]:
    return [replace(problem, id=f"{prefix}-{index:04d}") for index, problem in enumerate(problems)]


def _too_few(message: str, found: OwnProblems) -> InputError:
    return InputError("\n".join([message, *found.notes]))


def _rows(source: str, split: str, data: Data) -> Iterable[Row] | None:
    if source.startswith(HUB):
        return _hub_rows(source, split)
    columns = {column_name(data.question_column), column_name(data.answer_column)}
    wanted = f"'{data.question_column}' and '{data.answer_column}' (data.question_column and data.answer_column)"
    return read_rows(Path(source), lambda header: len(header) > 1 and bool(columns & set(header)), wanted)


def _hub_rows(source: str, split: str) -> Iterable[Row] | None:
    import datasets

    name, config, revision = hub_source(source)
    try:
        rows = datasets.load_dataset(name, config, revision=revision).get(split)
    except Exception as error:  # the hub's clients raise a dozen unrelated types
        advice = how_to_get_access(error, f"datasets/{name}")
        raise InputError(f"Could not load {source} ({brief(error)}) {advice}".strip()) from error
    return rows and (
        Row(f"{source}, {split} row {number}", {column_name(key): value for key, value in row.items()})
        for number, row in enumerate(rows, 1)
    )


def _problems(rows: Iterable[Row], data: Data, seen: dict[str, Problem], found: OwnProblems) -> Iterator[Problem]:
    in_test, has_columns = set(seen), False
    extra = sorted(fields_of(data.prompt) - {"question"})
    columns = [column_name(name) for name in (data.question_column, data.answer_column, *extra)]
    columns += [column_name(data.solution_column)] if data.solution_column else []
    for row in rows:
        if row.values and not has_columns:  # a later row that lacks one only has an empty cell
            for name in (name for name in columns if name not in row.values):
                raise InputError(f"{row.place}: {unknown_name('column', name, row.values)} See data.*_column.")
            has_columns = True
        question, answer, *others = (_text(row.values.get(name), row.place, name) for name in columns)
        if not (question and answer):
            found.left_out["without a question or an answer"].append(row.place)
            continue
        if question.casefold().rstrip(":") in ("total", "grand total", "sum"):
            found.left_out["as a spreadsheet's total"].append(row.place)
            continue
        working, _, answer = answer.rpartition("####")  # as in GSM8K
        gold, working = _gold(answer, row), others[-1] if data.solution_column else working.strip()
        solution = working if "####" in working else f"{working}\n#### {gold}".lstrip()
        problem = Problem.asking(row.place, question, gold, solution)
        problem = asked_with(data.prompt, problem, dict(zip(extra, others, strict=False)))
        key = " ".join(problem.prompt.casefold().split())
        if (first := seen.setdefault(key, problem)) is problem:
            yield problem
        elif first.gold != gold:
            raise InputError(f"{row.place} repeats {first.id} with another answer: {gold}, not {first.gold}.")
        else:
            reason = "of training since they are test problems" if key in in_test else "as repeats"
            found.left_out[reason].append(f"{row.place}, as {first.id}")


def _text(value: Any, place: str, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: '{column}' holds a {type(value).__name__}, and should hold text or a number.")
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    return f"{Decimal(str(value)):f}" if isinstance(value, float) else str(value).strip()


def _gold(answer: str, row: Row) -> str:
    """In its shortest form, since the strict score compares text."""
    text = answer.strip().replace("\u2212", "-").removeprefix("$")
    if row.dot_may_group and _GROUPED_OR_DECIMAL.fullmatch(text):
        raise InputError(f"{row.place}: with semicolons between the cells, {text} may be over a thousand or not.")
    if not _NUMBER.fullmatch(text):
        raise InputError(
            f"{row.place}: the answer {answer.strip()[:40]!r} is not a number such as 18, -2.5 or 1,200. "
            "Both scorers judge numbers only."
        )
    text = f"{Decimal(text.replace(',', '')):f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
