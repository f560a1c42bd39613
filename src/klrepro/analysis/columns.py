"""Which columns of a user's file hold the output, the gold and the id."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from klrepro.util.errors import InputError
from klrepro.util.tables import MISSING, Row, cell, column_name

# `resps`, `target` and `doc_id` are lm-evaluation-harness's; `gts`, `responses` and `reward_model` are verl's.
USUAL_NAMES = {
    "output": (
        *("output", "outputs", "resps", "response", "responses", "completion", "completions", "generation"),
        *("generations", "generated_text", "prediction", "predictions", "predict", "pred", "model_output"),
        *("model_outputs", "model_response", "model_answer", "model_prediction", "generated_solution"),
    ),
    "gold": (
        *("gold", "gts", "gt", "ground_truth", "reward_model.ground_truth", "target", "gold_answer"),
        *("correct_answer", "expected_answer", "reference_answer", "reference", "label", "tests", "test_list"),
    ),
    "id": ("id", "doc_id", "idx", "problem_id", "question_id", "task_id"),
}
EITHER = "answer"
"""In a data set it is the gold; beside a gold it may be the model's."""


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. The others are found among the usual ones."""

    output: str | None = None
    gold: str | None = None
    id: str | None = None

    def named(self, role: str) -> str | None:
        name = getattr(self, role)
        return None if name is None else column_name(name)

    def is_header(self, names: Collection[str]) -> bool:
        found = [
            {name for name in (self.named(role) or "", *USUAL_NAMES[role], EITHER) if name and _is_among(name, names)}
            for role in ("output", "gold")
        ]
        return all(found) and len(found[0] | found[1]) > 1


def present(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    columns = {name for row in rows for name in row.values}
    return [name for name in names if _is_among(name, columns) and any(cell(row, name) is not MISSING for row in rows)]


def disagreement(rows: Sequence[Row], names: Sequence[str], read: Callable[[Row, str], Any]) -> Row | None:
    """The first row in which it matters which of the columns is read."""
    for row in rows if len(names) > 1 else ():
        values = [_reading(row, name, read) for name in names if cell(row, name) is not MISSING]
        if any(value != values[0] for value in values):
            return row
    return None


def ambiguity(row: Row, role: str, names: Sequence[str]) -> InputError:
    listed = " and ".join(f"'{name}'" for name in names)
    return InputError(
        f"{row.place}: the columns {listed} could each be the {role}, and they differ. Choose with --{role}-column."
    )


def absence(row: Row, role: str, name: str) -> InputError:
    return InputError(
        f"{row.place}: there is no '{name}'. The row has: {', '.join(row.values)[:200]}. "
        f"Name the {role}'s column with --{role}-column."
    )


def _is_among(name: str, columns: Collection[str]) -> bool:
    return name in columns or name.partition(".")[0] in columns


def _reading(row: Row, name: str, read: Callable[[Row, str], Any]) -> Any:
    try:
        return read(row, name)
    except InputError:
        return cell(row, name)
