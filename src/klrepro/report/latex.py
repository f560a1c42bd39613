"""The one writer of LaTeX tables."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from klrepro.report.escaping import latex_text, one_line
from klrepro.report.parts import Table

_INTERVAL = re.compile(r" \(([-+.\d]+ to [-+.\d]+)\)$")


def latex_table(
    table: Table, left_columns: Sequence[int] = (0,), intervals: Literal["beside", "below"] = "beside"
) -> str:
    """For booktabs, with the caption as a comment. A row of one cell is a heading over the rows that follow it."""
    columns = "".join("l" if place in left_columns else "r" for place in range(len(table.header)))
    lines = [f"% {one_line(table.caption)}", rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}", r"\toprule"]
    lines += [_row([latex_text(name) for name in table.header]), r"\midrule"]
    indent = ""
    for label, *cells in table.rows:
        if cells:
            lines += _rows(indent + latex_text(label), cells, intervals)
            continue
        if indent:
            lines.append(r"\midrule")
        lines.append(_row([rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{{latex_text(label)}}}"]))
        indent = r"\quad "
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"]) + "\n"


def _rows(label: str, cells: Sequence[str], intervals: str) -> Iterator[str]:
    parts = [_INTERVAL.split(cell) if intervals == "below" else [cell] for cell in cells]
    yield _row([label, *(_numbers(part[0]) for part in parts)])
    if any(len(part) > 1 for part in parts):
        yield _row(["", *(rf"{{\scriptsize {_numbers(part[1])}}}" if len(part) > 1 else "" for part in parts)])


def _numbers(cell: str) -> str:
    """With a minus sign for a hyphen."""
    return re.sub(r"(?<!\w)-(?=\d)", "$-$", latex_text(cell))


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
