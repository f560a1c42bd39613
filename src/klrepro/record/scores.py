"""The scores of one file of answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from klrepro.record.answers import Answer
from klrepro.tasks.lenient import lenient_score
from klrepro.tasks.strict import strict_answer, strict_score

Score = Literal["strict", "lenient"]
SCORES: tuple[Score, ...] = ("strict", "lenient")


@dataclass(frozen=True)
class Scored:
    """One file of answers. The arrays hold a flag for each problem, in the order of the ids."""

    strict: np.ndarray
    lenient: np.ndarray
    formatted: float
    """The share that has a '#### ' number where verl looks for one, right or wrong."""
    truncated: float

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Scored":
        answers = sorted(answers, key=lambda answer: answer.id)
        return cls(
            strict=np.array([strict_score(answer.output, answer.gold) for answer in answers]),
            lenient=np.array([lenient_score(answer.output, answer.gold) for answer in answers]),
            formatted=sum(strict_answer(answer.output) is not None for answer in answers) / len(answers),
            truncated=sum(answer.finish_reason == "length" for answer in answers) / len(answers),
        )

    def share(self, score: Score) -> float:
        return float(getattr(self, score).mean())

    def shares(self) -> dict[str, float]:
        rates = {"format_rate": self.formatted, "truncated": self.truncated}
        return {"n": len(self.strict), **{score: self.share(score) for score in SCORES}, **rates}
