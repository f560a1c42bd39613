"""A study's report as a W&B Report: the same words and tables, with live panels in place of the figures."""

from typing import Any

from klrepro.analysis.study import Study
from klrepro.record.history import REFERENCE_KL
from klrepro.report.content import build_report
from klrepro.report.escaping import markdown_text, one_line
from klrepro.report.render import section_as_markdown
from klrepro.util.digests import digest_of_value
from klrepro.util.paths import study_folder

# These quote the user's own settings, which may hold paths.
_KEPT_LOCAL = ("Departures from the post", "Provenance")
_PANELS = {
    "Accuracy": {"test/strict": "Strict test accuracy", "test/lenient": "Lenient test accuracy"},
    "KL": {REFERENCE_KL: "KL to the reference", "actor/reward_kl_penalty_coeff": "The reward's KL coefficient"},
    "Length and entropy": {"response_length/mean": "Tokens a response", "actor/entropy": "Entropy per token"},
    "Time": {"timing_s/step": "Seconds a step"},
}


def default_title(study: Study) -> str:
    """A report is found again by its title, so this holds nothing that more seeds or another clone would change."""
    first = study.first
    return f"klrepro {study_folder(first.study, first.base)}" + f" {digest_of_value(first.settings)[:6]}" * bool(
        first.settings
    )


def build_wandb_report(study: Study, entity: str, project: str, title: str) -> Any:
    import wandb_workspaces.reports.v2 as wr

    report = build_report(study, None)
    blocks = [
        wr.MarkdownBlock("\n\n".join([f"**{markdown_text(report.finding)}**", *map(markdown_text, report.cautions)]))
    ]
    for section in report.sections:
        has_content = section.title in _PANELS or any(table.rows for table in section.tables)
        if has_content and section.title not in _KEPT_LOCAL:
            blocks.append(wr.H2(section.title))
            if any(table.rows for table in section.tables):
                blocks.append(wr.MarkdownBlock(section_as_markdown(section)))
            if section.title in _PANELS:
                blocks.append(_panel_grid(wr, study, _PANELS[section.title]))
    return wr.Report(entity=entity, project=project, title=title, description=one_line(report.title), blocks=blocks)


def _panel_grid(wr: Any, study: Study, panels: dict[str, str]) -> Any:
    """By the runs' ids, so that other runs in the project stay out."""
    runsets = [
        wr.Runset(name=arm, filters=f"Metric('ID') in {[run.manifest.run_id for run in runs]}")
        for arm, runs in study.ended.items()
    ]
    grouping = {"groupby": wr.Config("arm"), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    plots = [
        wr.LinePlot(
            title=f"{title}: mean and range of seeds",
            x="epoch" if metric.startswith("test/") else "step",
            y=[metric],
            **grouping,
        )
        for metric, title in panels.items()
    ]
    return wr.PanelGrid(runsets=runsets, panels=plots)
