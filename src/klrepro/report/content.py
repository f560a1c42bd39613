"""What the report says, in order. HTML, Markdown and W&B all show this, so they cannot differ."""

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.report.cautions import cautions
from klrepro.report.parts import Report
from klrepro.report.results import Results
from klrepro.report.sections import fill, make_section
from klrepro.report.sources import study_sources
from klrepro.util.wording import paragraph

_OF_TRAINING = (
    *("accuracy", "by_step", "cost", "strict_against_lenient", "examples", "comparison", "equal_samples"),
    *("runs", "stability", "kl", "reward_parts", "groups", "behaviour", "time"),
)
_WITHOUT_TEST_SCORES = ("stability", "kl", "reward_parts", "groups", "behaviour", "time", "provenance")
_OF_THE_POST = ("verdicts", "departures", "others_runs", "published_scores")


def build_report(study: Study, reference: Summary | None) -> Report:
    return report_on(Results.of(study, reference))


def report_on(results: Results) -> Report:
    """The sections that answer the study's question come first. The others are folded."""
    study, first = results.study, results.study.first
    names = ["grid"] if study.hides_test else results.notes.sections if study.trains else []
    asked = [section for name in names if (section := make_section(name, results))]
    if not (study.hides_test or any(section.answer for section in asked)):
        usual = make_section("accuracy" if study.trains else "start", results)
        asked = [*filter(None, [usual]), *(section for section in asked if section.name != "accuracy")]
    unfolded = ["verdicts", "what_ran"] if results.has_a_verdict else ["what_ran"]
    folded = [*(_OF_TRAINING if study.trains else ()), "sampled", "transfer", "departures_from_study"]
    folded += [*(_OF_THE_POST if results.is_about_the_post else ()), "provenance"]
    if study.hides_test:
        folded = [name for name in folded if name in _WITHOUT_TEST_SCORES]
    others = [name for name in dict.fromkeys(unfolded + folded) if name not in {section.name for section in asked}]
    sections = [*asked, *filter(None, (make_section(name, results, folded=name not in unfolded) for name in others))]

    name = f"{first.study} over {first.base}" if first.base else first.study
    answer = next((section.answer for section in asked if section.answer), "")
    return Report(
        title=f"Study {name}: {results.notes.question or first.purpose}",
        finding=paragraph(fill("opening", results).finding(answer)),
        cautions=cautions(study),
        sections=sections,
        sources=study_sources(study, results.is_about_the_post),
        figure=next((chart for section in sections for chart in section.charts), None),
        about_the_post=results.is_about_the_post,
    )
