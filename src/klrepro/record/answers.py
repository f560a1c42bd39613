"""A model's answers to one split at one epoch."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from klrepro.errors import KlreproError


@dataclass(frozen=True)
class Answer:
    id: str
    gold: str
    output: str
    finish_reason: Literal["stop", "length"]


def check_answers(answers: Sequence[Answer], expected_ids: Collection[str], place: str) -> None:
    """Every problem is answered exactly once. verl would count a missing answer as a wrong one."""
    counts = Counter(answer.id for answer in answers)
    faults = {
        "missing": sorted(set(expected_ids) - set(counts)),
        "doubled": sorted(id for id, count in counts.items() if count > 1),
        "unexpected": sorted(set(counts) - set(expected_ids)),
    }
    found = [f"{len(ids)} {kind} (first: {ids[0]})" for kind, ids in faults.items() if ids]
    if found:
        raise KlreproError(f"The answers of {place} are not whole: {', '.join(found)}.")
