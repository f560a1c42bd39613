"""Functions of released modules whose work the templates do today. moved.py keeps their old paths."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import Claim
from klrepro.evidence.describe import NOT_OURS
from klrepro.evidence.findings import find_accuracy
from klrepro.evidence.ledger import Ledger, load_ledger
from klrepro.protocol.rules import Protocol
from klrepro.report.charts import make_chart
from klrepro.report.content import report_on
from klrepro.report.others import draw_others_runs
from klrepro.report.parts import Chart, Section, Table
from klrepro.report.results import Results
from klrepro.report.sections import make_section
from klrepro.report.tables import make_table
from klrepro.report.tables.quoted import table_of_runs, table_of_scores
from klrepro.report.templates import WORDING
from klrepro.util.wording import paragraph

OTHERS_RUNS = "Others' runs"
STABILITY = "Stability"


def _sections(study: Study, *names: str, reference: Summary | None = None) -> list[Section]:
    results = Results.of(study, reference)
    return [section for name in names if (section := make_section(name, results))]


def _section(name: str, study: Study) -> Section:
    return _sections(study, name)[0]


def _asked_for(names: Sequence[str], study: Study) -> list[Section]:
    return _sections(study, *(name for name in Results.of(study).notes.sections if name in names))


def _with_claims(study: Study, claims: Sequence[Claim]) -> Results:
    return Results(study, replace(Results.of(study).summary, claims=list(claims)))


def what_ran(study: Study) -> Section:
    return _section("what_ran", study)


def departures(study: Study) -> Section:
    return _section("departures", study)


def provenance(study: Study) -> Section:
    return _section("provenance", study)


def cost(study: Study) -> Section:
    return _section("cost", study)


def strict_against_lenient(study: Study) -> Section:
    return _section("strict_against_lenient", study)


def stability(study: Study) -> Section:
    return _section("stability", study)


def accuracy(study: Study, reference: Summary | None) -> Section:
    return _sections(study, "accuracy", reference=reference)[0]


def comparisons(study: Study) -> Section:
    results = Results.of(study)
    section = make_section("comparison", results) or Section("Comparison", "")
    names = ("comparisons", "runs", "collapse", "reevaluations")
    return replace(section, tables=[make_table(name, results) for name in names])


def verdicts(study: Study, claims: Sequence[Claim]) -> Section:
    return replace(_section("verdicts", study), tables=[make_table("verdicts", _with_claims(study, claims))])


def finding(study: Study, claims: Sequence[Claim]) -> str:
    return report_on(_with_claims(study, claims)).finding


def start_section(study: Study, ledger: Ledger) -> Section:
    return _section("start", study)


def further_sections(study: Study) -> list[Section]:
    return _sections(study, "sampled", "transfer")


def group_sections(study: Study) -> list[Section]:
    return _sections(study, "groups")


def sweep_sections(study: Study) -> list[Section]:
    return _asked_for(("kl_target", "overlap", "collapse", "throughput"), study)


def signal_sections(study: Study) -> list[Section]:
    return _asked_for(("kl_pull", "rewards", "equal_samples"), study)


def sweep_finding(study: Study) -> str:
    return " ".join(section.answer for section in sweep_sections(study))


def others_runs(ledger: Ledger, protocol: Protocol) -> Section:
    found = find_accuracy("accuracy", {entry.id: entry for entry in ledger.entries}, protocol)
    words = _wording("others_runs", not_ours=NOT_OURS, what_others_found=lambda: found)
    chart = Chart("others-runs", words.charts["others-runs"], partial(draw_others_runs, ledger.entries, protocol))
    return Section(words.title, paragraph(words.text()), [chart], [table_of_runs(ledger)])


def published_scores(ledger: Ledger) -> Section:
    words = _wording("published_scores")
    return Section(words.title, paragraph(words.text()), tables=[table_of_scores(ledger)])


def published_figures() -> Section:
    return published_scores(load_ledger())


def _wording(name: str, **known: object) -> SimpleNamespace:
    return SimpleNamespace(**vars(WORDING.get_template(f"{name}.j2").make_module(known)))


def main_table(study: Study) -> Table:
    """Without today's last column, the samples."""
    table = make_table("accuracy", Results.of(study))
    return Table(table.header[:-1], [row[:-1] for row in table.rows])


def collapse_table(study: Study) -> Table:
    return make_table("collapse", Results.of(study))


def by_epoch(study: Study, reference: Summary | None) -> list[Chart]:
    return list(accuracy(study, reference).charts)


def by_cost(study: Study) -> list[Chart]:
    captions = {"accuracy-by-samples": "By training samples.", "accuracy-by-device-hours": "By training time."}
    return [make_chart(name, Results.of(study), caption) for name, caption in captions.items()]


def gains_chart(study: Study) -> Chart:
    return make_chart("gains", Results.of(study), "Gain in test accuracy under each score, with its interval.")


def kl_charts(study: Study) -> list[Chart]:
    return list(_section("kl", study).charts)


def behaviour_charts(study: Study) -> list[Chart]:
    return list(_section("behaviour", study).charts)


def time_chart(study: Study) -> Chart:
    return _section("time", study).charts[0]
