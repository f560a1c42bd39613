"""The stored summary against the recomputed one."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from klrepro.verify.earlier import ADDED_KEYS

_ABSENT = "nothing"
# What rests on the lenient score, and so may move with the scorer. The strict rule is verl's, and never moves.
_SCORER_DEPENDENT = re.compile(
    r"\.(lenient|lenient_interval|format_part|collapsed)\b"
    r"|^comparisons\[[^]]* lenient]|^collapse\[|\.(reason|observed)$"
)


@dataclass(frozen=True)
class Difference:
    place: str
    stored: Any
    computed: Any

    @property
    def may_follow_the_scorer(self) -> bool:
        return self.stored is not _ABSENT and bool(_SCORER_DEPENDENT.search(self.place))

    @property
    def may_follow_the_report_version(self) -> bool:
        return self.stored is _ABSENT and self.place.endswith(ADDED_KEYS)

    def __str__(self) -> str:
        return f"{self.place} is {_short(self.stored)}, and the records give {_short(self.computed)}."


def differences(stored: Any, computed: Any, place: str = "") -> Iterator[Difference]:
    if isinstance(stored, dict) and isinstance(computed, dict):
        for key in computed | stored:
            yield from differences(stored.get(key, _ABSENT), computed.get(key, _ABSENT), f"{place}.{key}".lstrip("."))
    elif isinstance(stored, list) and isinstance(computed, list):
        before, after = _by_name(stored), _by_name(computed)
        for name in after | before:
            yield from differences(before.get(name), after.get(name), f"{place}[{name}]")
    elif not _is_same(stored, computed):
        yield Difference(place, stored, computed)


def _by_name(items: list[Any]) -> dict[str, Any]:
    """So that a place reads runs[kl_ppo seed 2], and one missing item does not shift all the others."""
    named: dict[str, Any] = {}
    for index, item in enumerate(items):
        keys = [key for key in ("id", "arm", "seed", "a", "b", "score") if isinstance(item, dict) and key in item]
        name = " ".join(f"seed {item[key]}" if key == "seed" else str(item[key]) for key in keys) or str(index)
        named[name if name not in named else f"{name}, again at {index}"] = item
    return named


def _is_same(stored: Any, computed: Any) -> bool:
    """Other versions of SciPy may differ in the last digits."""
    if type(stored) in (int, float) and type(computed) in (int, float):
        return math.isclose(stored, computed, rel_tol=1e-7, abs_tol=1e-10)
    return type(stored) is type(computed) and bool(stored == computed)


def _short(value: Any) -> str:
    text = _ABSENT if value is _ABSENT else repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
