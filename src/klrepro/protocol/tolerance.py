"""From an interval to a verdict."""

from typing import Literal

from klrepro.protocol.intervals import Interval, risk_ratio_interval, wilson_interval
from klrepro.protocol.rules import Protocol
from klrepro.util.numbers import percent

Verdict = Literal["reproduced", "not reproduced", "inconclusive", "not tested"]


def against_tolerance(interval: Interval | None, floor: float, ceiling: float) -> Verdict:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if floor <= low and high <= ceiling:
        return "reproduced"
    return "not reproduced" if high < floor or low > ceiling else "inconclusive"


def judge_start(strict: float, problems: int, protocol: Protocol) -> tuple[Verdict, str]:
    """What the score before training decides of the claim on accuracy, and that in words."""
    claim, interval = protocol.accuracy, wilson_interval(strict * problems, problems, protocol.confidence_of_verdicts)
    floor, ceiling = ((claim.start or 0) + side * claim.tolerance for side in (-1, 1))
    facts = f"The starting model scores {percent(strict, interval)}, and the claim needs {floor:.0%} to {ceiling:.0%}."
    if against_tolerance(interval, floor, ceiling) == "not reproduced":
        return "not reproduced", f"{facts} No training can change that."
    return "inconclusive", f"{facts} That does not rule the claim out, so it rests on the end of training."


def collapse_verdict(with_kl: tuple[int, int], without_kl: tuple[int, int], protocol: Protocol) -> Verdict:
    """Each arm is given as its collapses and its runs."""
    low, high = risk_ratio_interval(*without_kl, *with_kl, protocol.confidence_of_verdicts)
    if protocol.collapse.within:
        return against_tolerance((low, high), *protocol.collapse.within)
    if high < protocol.collapse.ratio:
        return "not reproduced"
    return "reproduced" if low > 1 else "inconclusive"
