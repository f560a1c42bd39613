"""Defines a study's file, and the cells of its grid. The packaged studies are in recipes/studies/."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from klrepro.spec.recipe import NAME, Positive, Seed, SettingsModel
from klrepro.util.errors import InputError

MAX_SEEDS = 1000
MAX_CELLS = 256
_LONGEST_WORD = 24  # for a value, in a cell's name

ReportSection = Literal[
    "accuracy",
    "strict_against_lenient",
    "comparison",
    "equal_samples",
    "kl_pull",
    "kl_target",
    "collapse",
    "overlap",
    "throughput",
    "rewards",
    "examples",
    "sampled",
    "transfer",
    "beside_the_claim",
    "grid",
]
"""Each is a template in report/wording/."""


class _Documented(SettingsModel):
    """The docstring below each field is what the manual's reference shows."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Variant(_Documented):
    """An arm of a sweep."""

    arm: str
    """The arm that it starts from."""
    recipe: dict[str, Any] = {}
    """Its differences, which `set` cannot override."""
    scale: dict[str, Positive] = {}
    """Keys to multiply, so that one variant fits bases of any size."""


class ReportOptions(_Documented):
    """What a study's report asks, and what it shows besides the usual sections."""

    question: str | None = None
    """The report's title. By default that is the study's purpose."""
    sections: list[ReportSection] = []
    """The sections that answer the question, and so come first. The first one's figure opens the report."""
    about_the_post: bool = False
    """Add the verdicts, the departures from the post and others' runs. A study that reaches a verdict has them."""
    examples: Annotated[int, Field(ge=0, le=10)] = 0
    """Problems of each kind of change whose answers are shown before and after training."""
    departures_from: str | None = None
    """A packaged study. The report lists every setting in which this one differs from it."""
    reasons: dict[str, str] = {}
    """The reasons for those departures, by key."""


class StudySpec(_Documented):
    """What a study's file says."""

    purpose: str
    """What the study is for, in one line."""
    arms: list[str] = []
    """The arms to run. By default, all the variants."""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | Annotated[list[Seed], Field(min_length=1, max_length=MAX_SEEDS)]
    """How many, counting up from first_seed; or a list of them."""
    first_seed: Seed = 1
    """By default 1."""
    grid: dict[str, Any] = {}
    """A list of values for each of some recipe keys. Every arm runs with every combination."""
    recipe: dict[str, Any] = {}
    """Differences from the base recipe, for every arm."""
    base: str | None = None
    """For a sweep: the study whose model, problems and hardware it takes."""
    for_base: dict[str, dict[str, Any]] = {}
    """Further differences, by base."""
    variants: dict[Annotated[str, Field(pattern=NAME)], Variant] = {}
    """Further arms, by name."""
    report: ReportOptions = ReportOptions()

    @property
    def seed_list(self) -> list[int]:
        if isinstance(self.seeds, list):
            return list(dict.fromkeys(self.seeds))
        return list(range(self.first_seed, self.first_seed + self.seeds))


class Cell(SettingsModel):
    """An arm of a grid."""

    arm: str
    """The arm that it was made from."""
    values: dict[str, Any]


class StudyFile(StudySpec):
    """A study, and where it was found."""

    name: str
    cells: dict[str, Cell] = {}
    """The grid's cells, by their names as arms. Each is among the variants too."""
    file: str | None = None
    """A user's own file, from the working directory. For one that lies elsewhere, only its name."""
    folder: Path
    """Where the user's own arms are looked for, and where the study's relative paths start."""


def cells_of(arms: Sequence[str], grid: Mapping[str, Any]) -> dict[str, Cell]:
    """Returns the cells by name, as in grpo-lr_0.0001. `grid` has dotted keys."""
    _check_grid(grid, len(arms))
    labels = [_labels_for(key, grid) for key in grid]
    cells = {}
    for arm in arms:
        for names, values in zip(product(*labels), product(*grid.values()), strict=True):
            cells["-".join([arm, *names])] = Cell(arm=arm, values=dict(zip(grid, values, strict=True)))
    return cells


def _check_grid(grid: Mapping[str, Any], arms: int) -> None:
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"grid: {key} needs a list of values, as in [1, 2].")
        if any(value in values[:place] for place, value in enumerate(values)):
            raise InputError(f"grid: {key} has a value twice.")
    count = arms * math.prod(len(values) for values in grid.values())
    if count > MAX_CELLS:
        raise InputError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS}.")


def _labels_for(key: str, grid: Mapping[str, Any]) -> list[str]:
    """Labels each of a key's values. The key's last part is enough, unless another key ends alike."""
    ending = key.rpartition(".")[2]
    is_ambiguous = any(other != key and other.rpartition(".")[2] == ending for other in grid)
    prefix = _plain(key if is_ambiguous else ending)
    return [f"{prefix}_{word}" for word in _words_for(grid[key])]


def _words_for(values: Sequence[object]) -> list[str]:
    """Spells the values for a folder's name. Those that would be long or alike are numbered instead."""
    words = [_plain("null" if value is None else str(value).lower()) for value in values]
    if len(set(words)) == len(words) and max(map(len, words)) <= _LONGEST_WORD:
        return words
    return [str(number) for number in range(1, len(values) + 1)]


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text.replace("+", "plus"), flags=re.ASCII).strip("_")
