"""What the report says, in order. HTML, Markdown and W&B all show this, so they cannot differ.

Each section is a template in wording/. A template sets `title`. It may set `shown`, `notes` and `command`, and `charts`
and `tables`, which give a caption for each name. It may define the macro `text`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from klrepro.record.events import AlertEvent, NoFlashAttnEvent
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import Summary
from klrepro.results.claims.evidence import NOT_OURS, find_accuracy
from klrepro.results.claims.published_runs import load_published_runs
from klrepro.results.report.charts import make_chart
from klrepro.results.report.incidents import tell_incidents
from klrepro.results.report.parts import Opening, Report, Section
from klrepro.results.report.phrases import (
    WORDING,
    command_to_repeat,
    describe_decoding,
    describe_reward,
    describe_sampling,
    has_adapters,
    model_label,
    names_a_method,
    phrase,
    precisions,
    problems_label,
    run_names,
    study_sources,
)
from klrepro.results.report.results import Results, start_scores
from klrepro.results.report.tables import make_table
from klrepro.results.report.training_charts import has_common_kl, loss_metrics, reward_parts
from klrepro.spec.tasks import TASKS
from klrepro.tasks import SCORER_VERSION
from klrepro.tasks.graders import summary_of
from klrepro.tasks.graders.base import timed_out_note
from klrepro.util.wording import paragraph
from klrepro.verl.metrics import WEIGHT_SYNC_ALERT

# The folded sections, in the report's order.
_OF_TRAINING = (
    "accuracy",
    "cost",
    "strict_against_lenient",
    "examples",
    "comparison",
    "equal_samples",
    "runs",
    "stability",
    "kl",
    "reward_parts",
    "groups",
    "behaviour",
    "time",
)
_OF_ANY_STUDY = ("sampled", "transfer", "rescored", "departures_from_study")
_OF_THE_POST = ("verdicts", "departures", "others_runs", "published_scores")

_WITHOUT_TEST_SCORES = ("stability", "kl", "reward_parts", "groups", "behaviour", "time", "provenance")
"""The only folded sections that a study shows while it hides its test scores."""


def build_report(study: Study, reference: Summary | None) -> Report:
    return report_on(Results.of(study, reference))


def report_on(results: Results) -> Report:
    """Builds the report. The sections that answer the study's question come first, and most others are folded."""
    leading = _leading_sections(results)
    sections = leading + _further_sections(results, leave_out={section.name for section in leading})
    charts = [chart for section in sections for chart in section.charts]
    return Report(
        title=results.notes.question or results.study.first.purpose,
        opening=_opening(results),
        sections=sections,
        sources=study_sources(results.study, about_the_post=results.is_about_the_post),
        figure=charts[0] if charts else None,
        about_the_post=results.is_about_the_post,
    )


def make_section(name: str, results: Results, folded: bool = False) -> Section | None:
    """Fills in a section's template. Returns None if the study has nothing to show in it."""
    template = _fill(name, results)
    if not getattr(template, "shown", True):
        return None
    charts = getattr(template, "charts", {})
    tables = getattr(template, "tables", {})
    return Section(
        title=paragraph(template.title),
        text=_text_of(template, "text"),
        charts=[make_chart(chart, results, paragraph(caption)) for chart, caption in charts.items() if caption],
        tables=[make_table(table, results, paragraph(text)) for table, text in tables.items() if text is not None],
        command=getattr(template, "command", ""),
        notes=getattr(template, "notes", ()),
        folded=folded,
        name=name,
    )


def _opening(results: Results) -> Opening:
    template = _fill("opening", results)
    finding = results.summary.finding
    return Opening(
        what_ran=_text_of(template, "what_ran"),
        verdicts=_text_of(template, "verdicts"),
        credit=_text_of(template, "credit"),
        finding=finding.text if finding else "",
        untested=_text_of(template, "untested"),
        table=make_table(results.main_table, results, paragraph(template.caption(results.main_table))),
        cautions=_cautions(results.study),
    )


def _leading_sections(results: Results) -> list[Section]:
    """The sections that the study's file asks for. If none of them has a figure, the usual one goes before them."""
    study = results.study
    if study.hides_test:
        return _shown_sections(["grid"], results)
    if not study.trains:
        return _shown_sections(["start"], results)
    asked = _shown_sections(results.notes.sections, results)
    if any(section.charts for section in asked):
        return asked
    return _shown_sections(["accuracy"], results) + [section for section in asked if section.name != "accuracy"]


def _further_sections(results: Results, leave_out: set[str]) -> list[Section]:
    unfolded = ["verdicts"] if results.has_a_verdict else []
    unfolded += ["what_ran", "methods"]
    unfolded = [name for name in unfolded if name not in leave_out]
    folded = [name for name in _folded_names(results) if name not in leave_out and name not in unfolded]
    return _shown_sections(unfolded, results) + _shown_sections(folded, results, folded=True)


def _folded_names(results: Results) -> list[str]:
    names: list[str] = []
    if results.study.trains:
        names += _OF_TRAINING
    names += _OF_ANY_STUDY
    if results.is_about_the_post:
        names += _OF_THE_POST
    names.append("provenance")
    if results.study.hides_test:
        return [name for name in names if name in _WITHOUT_TEST_SCORES]
    return names


def _shown_sections(names: list[str], results: Results, folded: bool = False) -> list[Section]:
    sections = [make_section(name, results, folded=folded) for name in names]
    return [section for section in sections if section]


def _cautions(study: Study) -> list[str]:
    def runs_that(test: Callable[[RunResult], object]) -> list[tuple[str, int]]:
        return [(run.manifest.arm, run.manifest.seed) for run in study.runs if test(run)]

    groups = {
        "unfinished": runs_that(lambda run: not run.has_ended) + study.not_started,
        "stopped": runs_that(lambda run: run.manifest.status == "stopped"),
        "collapsed": runs_that(lambda run: run.has_collapsed(study.protocol.collapse_rule)),
        "rolled_back": runs_that(lambda run: run.training.rollbacks),
        "fell_back": runs_that(lambda run: run.arm != run.manifest.arm),
        "no_flash_attn": runs_that(lambda run: run.history.last(NoFlashAttnEvent)),
        "weight_sync": runs_that(_had_a_weight_sync_alert),
    }
    total = len(study.runs) + len(study.not_started)
    lines = [phrase("caution", kind, len(runs), total, run_names(runs)) for kind, runs in groups.items() if runs]
    if timed_out := sum(run.timed_out for run in study.runs):
        lines.append(timed_out_note(timed_out))
    if study.protocol_changed:
        lines.append(phrase("protocol_changed"))
    return lines


def _had_a_weight_sync_alert(run: RunResult) -> bool:
    return any(alert.name == WEIGHT_SYNC_ALERT for alert in run.history.of(AlertEvent))


def _text_of(template: Any, macro: str) -> str:
    return paragraph(getattr(template, macro)()) if hasattr(template, macro) else ""


def _fill(name: str, results: Results) -> Any:
    """Runs a template. What it sets, and its macros, are the attributes of the result."""
    study = results.study
    first = study.first
    context = {
        "results": results,
        "summary": results.summary,
        "protocol": study.protocol,
        "first": first,
        "trains": study.trains,
        "study_name": f"{first.study} over {first.base}" if first.base else first.study,
        "model": model_label(first.model.name),
        "dataset": problems_label(first.dataset.name),
        "how_it_grades": summary_of(results.summary.grader),
        "second_test_set": problems_label(study.transfer_task),
        "second_test_set_borrows_the_prompt": TASKS[study.transfer_task].goes_with is not None,
        "not_ours": NOT_OURS,
        "newest_scorer": SCORER_VERSION,
        # Few templates need these, so each is computed only when one calls it.
        "what_others_found": partial(_what_others_found, study),
        "describe_decoding": partial(describe_decoding, study),
        "describe_reward": partial(describe_reward, study),
        "describe_sampling": partial(describe_sampling, study),
        "command_to_repeat": partial(command_to_repeat, study),
        "has_adapters": partial(has_adapters, study),
        "precisions": partial(precisions, study),
        "has_common_kl": partial(has_common_kl, study),
        "names_a_method": partial(names_a_method, study),
        "loss_metrics": partial(loss_metrics, study),
        "reward_parts": partial(reward_parts, study),
        "start_scores": partial(start_scores, study),
        "tell_incidents": partial(tell_incidents, study),
    }
    return WORDING.get_template(f"{name}.j2").make_module(context)


def _what_others_found(study: Study) -> object:
    return find_accuracy("accuracy", {entry.id: entry for entry in load_published_runs().entries}, study.protocol)
