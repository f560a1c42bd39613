"""Seeded problems that ask for the smallest of some two-digit numbers.

No set of numbers is asked twice, in whatever order, so the splits are disjoint. The hard split has longer lists.
"""

import itertools
import random
from collections.abc import Iterator

from klrepro.spec.tasks import TASKS
from klrepro.tasks.problems import Problem, Splits

_NUMBERS = range(10, 100)
_LENGTH = 6
_HARD_LENGTH = 10


def generate_splits() -> Splits:
    return _splits_of("smallest", _LENGTH)


def generate_hard_split() -> Splits:
    return _splits_of("smallest_hard", _HARD_LENGTH)


def _splits_of(task: str, length: int) -> Splits:
    lists = _distinct_lists(length)
    splits = {}
    for split, size in TASKS[task].sizes.items():
        its_lists = itertools.islice(lists, size)
        splits[split] = [_pose(f"{task}-{split}-{index:04d}", numbers) for index, numbers in enumerate(its_lists)]
    return splits


def _distinct_lists(length: int) -> Iterator[list[int]]:
    rng = random.Random(length)
    asked = set()
    while True:
        numbers = rng.sample(_NUMBERS, length)
        if frozenset(numbers) not in asked:
            asked.add(frozenset(numbers))
            yield numbers


def _pose(id: str, numbers: list[int]) -> Problem:
    question = f"What is the smallest of {', '.join(map(str, numbers))}?"
    return Problem.asking(id, question, str(min(numbers)), f"#### {min(numbers)}")
