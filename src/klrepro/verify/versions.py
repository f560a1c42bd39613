"""What each released version of the report did otherwise. Only that much of its results is not held to today's."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import Claim
from klrepro.protocol.power import smallest_detectable
from klrepro.report.others import OTHERS_RUNS

ADDED_KEYS = ("mean_reward", "mean_reference_kl", "caveats")


@dataclass(frozen=True)
class ReportVersion:
    summary: Callable[[Summary, Study], Summary]
    """From today's summary to the one that this version wrote."""
    claim: Callable[[Claim], Claim]
    changed_sections: tuple[str, ...]
    changed_paragraphs: tuple[str, ...]
    """By how they begin, then and now."""
    added_sections: tuple[str, ...] = ()


def _without_caveats(claim: Claim) -> Claim:
    return replace(claim, reason=claim.reason.removesuffix("".join(f" {each}" for each in claim.caveats)), caveats=[])


def _as_first_version(summary: Summary, study: Study) -> Summary:
    old: Summary = copy.deepcopy(summary) | {"report_version": 1}
    for claim in old["claims"]:
        claim["reason"] = _without_caveats(Claim(**claim)).reason
    for item in old["runs"] + old["claims"]:
        for key in ADDED_KEYS:
            item.pop(key, None)
    for each in old["comparisons"]:
        if each["smallest_detectable"] is not None:  # it was given before Holm's correction
            rules = (study.protocol.confidence, study.protocol.power)
            each["smallest_detectable"] = smallest_detectable(each["differences"], *rules)
    return old


EARLIER_REPORTS = {
    1: ReportVersion(
        _as_first_version,
        _without_caveats,
        changed_sections=("Comparison", "KL", "Published figures"),
        added_sections=(OTHERS_RUNS,),
        changed_paragraphs=("Greedy, ", "Sampled at ", "Arms make ", "A step ", "Strict is verl"),
    )
}
