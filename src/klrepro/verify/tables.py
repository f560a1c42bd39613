"""A stored table against the recomputed one. Numbers, names and verdicts are compared, and no other word."""

import re
from collections.abc import Iterator, Sequence
from typing import get_args

from klrepro.protocol.tolerance import Verdict
from klrepro.record.scores import SCORES
from klrepro.report.escaping import one_line
from klrepro.report.pages import StoredRow
from klrepro.report.parts import Table
from klrepro.report.results import Results

_NUMBER = r"[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?%?"
_STATES = ("complete", "stopped", "unfinished", "collapsed", "not started")


def facts_pattern(results: Results) -> re.Pattern[str]:
    summary = results.summary
    arms = [*(run.counted_as for run in summary.runs), *(arm for arm, _ in summary.not_started)]
    names = {*arms, one_line(summary.model), summary.dataset, *get_args(Verdict), *_STATES, *SCORES}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?:{longest_first})(?!\w)|{_NUMBER}")


def table_faults(stored: Sequence[StoredRow], computed: Table, facts: re.Pattern[str]) -> Iterator[str]:
    header, *rows = stored
    if len(rows) != len(computed.rows):
        yield f"line {header.line}: the table has {len(rows)} rows, and the records give {len(computed.rows)}."
        return
    for row, cells in zip(rows, computed.rows, strict=True):
        if len(row.cells) != len(cells):
            yield f"line {row.line}: the row has {len(row.cells)} cells, and the records give {len(cells)}."
            continue
        for column, (has, should) in enumerate(zip(map(one_line, row.cells), map(one_line, cells), strict=True)):
            if column not in computed.prose_columns and facts.findall(has) != facts.findall(should):
                yield f"line {row.line}: it has {has[:80]!r} where the records give {should[:80]!r}."


def latex_figures(text: str) -> list[tuple[int, list[str]]]:
    """The numbers of each row that has any, with its line. Of a row's label, only a count of seeds is taken."""
    found = []
    for line, row in enumerate(text.replace("$-$", "-").splitlines(), 1):
        label, _, cells = row.partition(" & ")
        numbers = re.findall(r"^\d+$|\d+(?= seeds?\))", label) + re.findall(_NUMBER, cells)
        if numbers and not row.startswith("%"):
            found.append((line, numbers))
    return found
