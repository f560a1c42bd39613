"""What each released version of the report did otherwise. Only that much of its results is not held to today's."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import Claim
from klrepro.report.parts import Report
from klrepro.verify.first_report import detectable_before_holm, first_latex_table, first_report, without_caveats

ADDED_KEYS = ("mean_reward", "mean_reference_kl", "caveats", "groups_without_signal", "sampled", "transfer")


@dataclass(frozen=True)
class ReportVersion:
    summary: Callable[[Summary, Study], Summary]
    """From today's summary to the one that this version wrote."""
    report: Callable[[Study, Summary | None], Report]
    latex_table: Callable[[Study], str]
    changed_sections: tuple[str, ...]
    """These are not compared, so none may hold a result of the study."""
    changed_paragraphs: tuple[str, ...]
    """By how they begin, then and now."""


def _as_first_version(summary: Summary, study: Study) -> Summary:
    old: Summary = copy.deepcopy(summary) | {"report_version": 1}
    for claim in old["claims"]:
        claim["reason"] = without_caveats(Claim(**claim)).reason
    for item in (old, *old["runs"], *old["claims"]):
        for key in ADDED_KEYS:
            item.pop(key, None)
    for each, comparison in zip(old["comparisons"], study.comparisons, strict=True):
        each["smallest_detectable"] = detectable_before_holm(comparison, study)
    return old


EARLIER_REPORTS = {
    1: ReportVersion(
        _as_first_version,
        first_report,
        first_latex_table,
        changed_sections=("Published figures",),
        changed_paragraphs=("Greedy, ", "Sampled at ", "Arms make ", "A step ", "Strict is verl"),
    )
}
