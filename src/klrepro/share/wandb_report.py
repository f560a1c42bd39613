"""A study's report as a W&B Report: the same words, tables and figures, and then live panels of the runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.record.history import KL_COEFFICIENT, REFERENCE_KL
from klrepro.report.content import build_report
from klrepro.report.escaping import one_line
from klrepro.report.parts import Chart, Report
from klrepro.report.render import section_as_markdown, text_files
from klrepro.share.curves import ENTROPY_PER_TOKEN
from klrepro.util.digests import digest_of_value
from klrepro.util.paths import study_folder

_LIVE_PANELS = {
    "test/strict": "Strict test accuracy",
    "test/lenient": "Lenient test accuracy",
    REFERENCE_KL: "KL to the reference",
    KL_COEFFICIENT: "The reward's KL coefficient",
    "response_length/mean": "Tokens a response",
    ENTROPY_PER_TOKEN: "Entropy per token",
    "timing_s/step": "Seconds a step",
}
_KEPT_LOCAL = ("departures", "departures_from_study", "provenance")
_WIDTH, _HEIGHT = 12, 10  # of a panel, in a grid that is 24 wide


def default_title(study: Study) -> str:
    """A report is found again by its title, so this holds nothing that more seeds or another clone would change."""
    first = study.first
    return f"klrepro {study_folder(first.study, first.base)}" + f" {digest_of_value(first.settings)[:6]}" * bool(
        first.settings
    )


def summary_run_id(title: str) -> str:
    """Of the run that holds a report's figures and summary."""
    return digest_of_value(title)[:12]


def figure_key(chart: Chart) -> str:
    return f"figures/{chart.name}"


def shared_report(study: Study, reference: Summary | None) -> Report:
    """Without the sections that quote the user's own settings, which may hold paths."""
    report = build_report(study, reference)
    sections = [section for section in report.sections if section.name not in _KEPT_LOCAL]
    # Links to the contents and to the figure's file would lead nowhere on W&B.
    return replace(report, sections=sections, lists_contents=False, figure=None)


def build_wandb_report(
    study: Study,
    entity: str,
    project: str,
    title: str,
    *,
    reference: Summary | None = None,
    ids: Mapping[str, str] | None = None,
) -> Any:
    """`ids` gives the runs' ids on W&B, where they are not our own."""
    import wandb_workspaces.reports.v2 as wr

    def runset(name: str, ours: Sequence[str]) -> Any:
        """By id, so that other runs in the project stay out."""
        theirs = [(ids or {}).get(id, id) for id in ours]
        return wr.Runset(name=name, filters=f"Metric('ID') in {theirs}")

    report = shared_report(study, reference)
    # All that report.md has above its sections, whatever that is, but for the title.
    opening = text_files(study, replace(report, sections=[]))["report.md"].strip().partition("\n")[2]
    blocks = [wr.MarkdownBlock(opening.strip())]
    for section in report.sections:
        blocks.append(wr.H2(one_line(section.title)))
        if text := section_as_markdown(section):
            blocks.append(wr.MarkdownBlock(text))
        if section.charts:
            figures = [
                wr.MediaBrowser(title=chart.caption, media_keys=[figure_key(chart)], num_columns=1)
                for chart in section.charts
            ]
            blocks.append(_grid(wr, [runset("Figures", [summary_run_id(title)])], figures))
    if study.trains:
        arms = [runset(arm, [run.manifest.run_id for run in runs]) for arm, runs in study.ended.items()]
        blocks += [wr.H2("Live panels"), _grid(wr, arms, [_line_plot(wr, *panel) for panel in _LIVE_PANELS.items()])]
    return wr.Report(entity=entity, project=project, title=title, description=one_line(report.title), blocks=blocks)


def _line_plot(wr: Any, metric: str, title: str) -> Any:
    grouping = {"groupby": wr.Config("arm"), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    x = "epoch" if metric.startswith("test/") else "step"
    return wr.LinePlot(title=f"{title}: mean and range of seeds", x=x, y=[metric], **grouping)


def _grid(wr: Any, runsets: list[Any], panels: list[Any]) -> Any:
    for place, panel in enumerate(panels):
        panel.layout = wr.Layout(x=place % 2 * _WIDTH, y=place // 2 * _HEIGHT, w=_WIDTH, h=_HEIGHT)
    return wr.PanelGrid(runsets=runsets, panels=panels)
