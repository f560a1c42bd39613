"""From an interval to a verdict."""

from typing import Literal

from klrepro.protocol.intervals import Interval, risk_ratio_interval
from klrepro.protocol.rules import Protocol

Verdict = Literal["reproduced", "not reproduced", "inconclusive", "not tested"]


def against_tolerance(interval: Interval | None, floor: float, ceiling: float) -> Verdict:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if floor <= low and high <= ceiling:
        return "reproduced"
    return "not reproduced" if high < floor or low > ceiling else "inconclusive"


def collapse_verdict(with_kl: tuple[int, int], without_kl: tuple[int, int], protocol: Protocol) -> Verdict:
    """Each arm is given as its collapses and its runs."""
    low, high = risk_ratio_interval(*without_kl, *with_kl, protocol.confidence_of_verdicts)
    if protocol.collapse.within:
        return against_tolerance((low, high), *protocol.collapse.within)
    if high < protocol.collapse.ratio:
        return "not reproduced"
    return "reproduced" if low > 1 else "inconclusive"
