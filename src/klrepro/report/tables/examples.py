"""A few answers before and after training. A rule picks them, so that they cannot be chosen to flatter."""

from collections.abc import Iterator

import numpy as np

from klrepro.analysis.results import RunResult
from klrepro.report.parts import Table
from klrepro.report.results import Results

_SHOWN_CHARACTERS = 600


def examples(results: Results) -> Table:
    count = results.notes.examples
    rows = [[arm, *row] for arm, runs in results.study.ended.items() if count for row in _rows(runs[0], count)]
    return Table(["Arm", "Change", "Problem", "Gold", "Before", "After"], rows)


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
            yield [label, old[place].id, *map(_shortened, (old[place].gold, old[place].output, new[place].output))]


def _shortened(answer: str) -> str:
    text, half = " ".join(answer.split()), _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
