"""Names of released modules that `verify` no longer needs. moved.py keeps their old paths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from klrepro.analysis.comparisons import Comparison
from klrepro.analysis.study import Study
from klrepro.analysis.summary import SUMMARY, Summary, summarise
from klrepro.analysis.verdicts import Claim
from klrepro.protocol.power import smallest_detectable
from klrepro.report.content import build_report
from klrepro.report.parts import Report
from klrepro.report.results import Results
from klrepro.util.files import read_json
from klrepro.verify.earlier import EARLIER_VERSIONS, first_latex, with_earlier_keys, with_earlier_statistics
from klrepro.verify.reports import stored_report_faults


@dataclass(frozen=True)
class ReportVersion:
    summary: Callable[[Summary, Study], Summary]
    report: Callable[[Study, Summary | None], Report]
    latex_table: Callable[[Study], str]
    changed_sections: tuple[str, ...]
    changed_paragraphs: tuple[str, ...]


def first_report(study: Study, reference: Summary | None) -> Report:
    """Version 1's statistics, in today's words."""
    return replace(build_report(with_earlier_statistics(study, 1), reference), lists_contents=False)


def first_latex_table(study: Study) -> str:
    return first_latex(Results.of(study))


def without_caveats(claim: Claim) -> Claim:
    return replace(claim, reason=claim.reason.removesuffix("".join(f" {each}" for each in claim.caveats)), caveats=[])


def detectable_before_holm(each: Comparison, study: Study) -> float | None:
    rules = (study.protocol.confidence, study.protocol.power)
    return None if each.smallest_detectable is None else smallest_detectable(each.differences, *rules)


def report_faults(
    folder: Path, study: Study, reference: Summary | None, earlier: ReportVersion | None = None, has_html: bool = True
) -> Iterator[str]:
    """The version is read from the folder's summary."""
    stored = read_json(folder / SUMMARY)
    if stored["report_version"] in EARLIER_VERSIONS:
        study = with_earlier_statistics(study, stored["report_version"])
    return stored_report_faults(folder, Results.of(study, reference), stored, has_html)


def _first_summary(summary: Summary, study: Study) -> Summary:
    return with_earlier_keys(summarise(with_earlier_statistics(study, 1), summary["reference"]), 1)


EARLIER_REPORTS = {1: ReportVersion(_first_summary, first_report, first_latex_table, (), ())}
