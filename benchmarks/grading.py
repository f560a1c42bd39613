"""How fast the sandbox grades code."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Figure, timed
from klrepro.tasks.graders import GRADERS
from klrepro.tasks.graders.base import Sample
from klrepro.tasks.mbpp import load_mbpp


def sandbox(_: Path) -> Iterator[Figure]:
    folder = os.environ.get("KLREPRO_TEST_MBPP")
    problems = [problem for split in load_mbpp(Path(folder) if folder else None).values() for problem in split]
    seconds, grades = timed(lambda: GRADERS["code"].grade_all([Sample(each.solution, each.gold) for each in problems]))
    passed = f"{sum(grade.strict for grade in grades)} of MBPP's {len(grades)} own solutions pass."
    yield Figure("grading code in the sandbox", len(grades) / seconds, "answers a second", at_least=20, detail=passed)
