"""Seeded two-step word problems in the style of GSM8K.

Splits are disjoint in their arithmetic, not merely in their wording: a calculation that is in dev or test appears
neither in the training split nor in the lessons on which the starting model is trained.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from klrepro.tasks.problems import Problem, Splits

SPLIT_SIZES = {"train": 1024, "dev": 256, "test": 512}
_SEED = 0

_NAMES = ("Ava", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana")
_ITEMS = ("apples", "books", "coins", "eggs", "pens", "shells")
_VERBS = {"+": ("buys", "finds", "wins"), "-": ("sells", "loses", "drops")}

# Only '####' earns the strict reward. The result's last digit picks a favourite, so that greedy answers vary too.
# The first lessons use the favourite alone, or a model would not pick the habit up in time.
_ENDINGS = ("The answer is {}.", "#### {}", "\\boxed{{{}}}")
_FAVOURITE_WEIGHT = 3
_FAVOURITE_ONLY_LESSONS = 4800


@dataclass(frozen=True)
class Calculation:
    start: int
    changes: tuple[int, int]

    @property
    def result(self) -> int:
        return self.start + sum(self.changes)

    def steps(self) -> Iterator[tuple[int, str, int, int]]:
        """Each step as (before, sign, amount, after)."""
        before = self.start
        for change in self.changes:
            yield before, "+" if change > 0 else "-", abs(change), before + change
            before += change


def partition() -> dict[str, list[Calculation]]:
    """Every calculation that stays positive, dealt out to the three splits and to 'lessons'."""
    changes = [sign * amount for sign in (1, -1) for amount in range(2, 10)]
    every = [Calculation(start, (a, b)) for start, a, b in itertools.product(range(5, 30), changes, changes)]
    pool = [calculation for calculation in every if all(after > 0 for *_, after in calculation.steps())]
    random.Random(_SEED).shuffle(pool)
    remaining = iter(pool)
    parts = {split: list(itertools.islice(remaining, size)) for split, size in SPLIT_SIZES.items()}
    return parts | {"lessons": list(remaining)}


def generate_splits() -> Splits:
    rng, parts = random.Random(_SEED), partition()
    return {
        split: [
            _pose(f"generated-{split}-{index:04d}", calculation, rng) for index, calculation in enumerate(parts[split])
        ]
        for split in SPLIT_SIZES
    }


def lessons(seed: int) -> Iterator[tuple[Problem, str]]:
    """An endless stream of problems with worked solutions."""
    rng, calculations = random.Random(seed), partition()["lessons"]
    for number in itertools.count():
        calculation = rng.choice(calculations)
        favourite = calculation.result % 10 % len(_ENDINGS)
        others = int(number >= _FAVOURITE_ONLY_LESSONS)
        weights = [_FAVOURITE_WEIGHT if index == favourite else others for index in range(len(_ENDINGS))]
        ending = rng.choices(_ENDINGS, weights)[0]
        yield _pose("lesson", calculation, rng), _solution(calculation, ending)


def _solution(calculation: Calculation, ending: str) -> str:
    working = [f"{before}{sign}{amount}={after}" for before, sign, amount, after in calculation.steps()]
    return "\n".join([*working, ending.format(calculation.result)])


def _pose(id: str, calculation: Calculation, rng: random.Random) -> Problem:
    name, item = rng.choice(_NAMES), rng.choice(_ITEMS)
    first, second = (f"{rng.choice(_VERBS[sign])} {amount}" for _, sign, amount, _ in calculation.steps())
    question = f"{name} has {calculation.start} {item}, {first} and then {second}. How many {item} does {name} have?"
    return Problem.asking(id, question, str(calculation.result), _solution(calculation, "#### {}"))
