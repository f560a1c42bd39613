"""A few answers before and after training. A rule picks them, so that they cannot be chosen to flatter."""

from collections.abc import Iterator

import numpy as np

from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.report.parts import Section, Table

_SHOWN_CHARACTERS = 600


def example_sections(study: Study) -> list[Section]:
    count = study.first.report.examples
    if not (count and study.ended):
        return []
    text = (
        "For each arm's first seed, the test problems are sorted by how training changed the answer, and the first of "
        "each kind are shown. Line breaks are left out, and so is the middle of a long answer."
    )
    tables = [
        Table(["Change", "Problem", "Gold", "Before", "After"], list(_rows(runs[0], count)), f"The arm {arm}.")
        for arm, runs in study.ended.items()
    ]
    return [Section("Answers before and after", text, tables=tables)]


def _rows(run: RunResult, count: int) -> Iterator[list[str]]:
    before, after = run.test[0], run.test[-1]
    kinds = {
        "Right before, and now in format too": before.lenient & ~before.strict & after.strict,
        "Wrong before, and now right": ~before.lenient & after.lenient,
        "Right before, and now wrong": before.lenient & ~after.lenient,
    }
    old, new = (run.record.read_answers("test", epoch) for epoch in (0, len(run.test) - 1))
    for kind, flags in kinds.items():
        label = f"{kind} ({flags.sum():,} of {len(flags):,})"
        for place in np.flatnonzero(flags)[:count]:
            yield [label, old[place].id, old[place].gold, _shortened(old[place].output), _shortened(new[place].output)]


def _shortened(answer: str) -> str:
    text, half = " ".join(answer.split()), _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
