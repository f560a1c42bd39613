"""A study's grid, as one variant for each arm and combination of values."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from klrepro.recipe.study_schema import Cell
from klrepro.util.errors import InputError

MAX_CELLS = 256


def cells_of(arms: Sequence[str], grid: Mapping[str, Any]) -> dict[str, Cell]:
    """By name, as in grpo-lr_0.0001. `grid` has dotted keys."""
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"grid: {key} needs a list of values, as in [1, 2].")
        if any(value in values[:place] for place, value in enumerate(values)):
            raise InputError(f"grid: {key} has a value twice.")
    if (count := len(arms) * math.prod(map(len, grid.values()))) > MAX_CELLS:
        raise InputError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS}.")
    endings = [key.rpartition(".")[2] for key in grid]
    words = [
        [f"{_plain(ending if endings.count(ending) == 1 else key)}_{word}" for word in _words_for(values)]
        for ending, (key, values) in zip(endings, grid.items(), strict=True)
    ]
    return {
        "-".join([arm, *names]): Cell(arm=arm, values=dict(zip(grid, values, strict=True)))
        for arm in arms
        for names, values in zip(product(*words), product(*grid.values()), strict=True)
    }


def _words_for(values: Sequence[Any]) -> list[str]:
    """Values that would be long or alike in a folder's name are numbered instead."""
    words = [_plain("null" if value is None else str(value).lower()) for value in values]
    if len(set(words)) == len(words) and max(map(len, words)) <= 24:
        return words
    return [str(number) for number in range(1, len(values) + 1)]


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text.replace("+", "plus"), flags=re.ASCII).strip("_")
