"""`klrepro publish`: a study's finished runs, its summary and its report, on W&B."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from klrepro.record.archive import opened
from klrepro.record.study_folder import SUMMARY
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study, analyse
from klrepro.results.analysis.summary import Summary, find_reference, summarise
from klrepro.results.report.browser import answer_rows
from klrepro.results.report.content import build_report
from klrepro.results.report.drawing import render_chart
from klrepro.results.report.escaping import one_line
from klrepro.results.report.parts import Chart, Report
from klrepro.results.report.render import MARKDOWN, section_as_markdown, text_files
from klrepro.spec.request import WandbTarget
from klrepro.tools.share.client import (
    HOW_TO_LOG_IN,
    RunLabels,
    configured_entity,
    import_wandb,
    numbered,
    open_run,
    require_login,
)
from klrepro.tools.share.live import open_record, send_news
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.files import JsonObject, digest_of_file, digest_of_value, write_atomically, write_json
from klrepro.util.paths import study_folder
from klrepro.util.terminal import say
from klrepro.verl.metrics import ENTROPY_PER_TOKEN, KL_COEFFICIENT, REFERENCE_KL, RESPONSE_LENGTH, STEP_SECONDS

_LIVE_PANELS = {
    "test/strict": "Strict test accuracy",
    "test/lenient": "Lenient test accuracy",
    REFERENCE_KL: "KL to the reference",
    KL_COEFFICIENT: "The reward's KL coefficient",
    RESPONSE_LENGTH: "Tokens a response",
    ENTROPY_PER_TOKEN: "Entropy per token",
    STEP_SECONDS: "Seconds a step",
}
_SECTIONS_KEPT_LOCAL = ("departures", "departures_from_study", "provenance")
_PANEL_WIDTH = 12  # in a grid that is 24 wide
_PANEL_HEIGHT = 10
_MAX_TABLE_ROWS = 10_000  # W&B cuts a longer table without a word
_MAX_TITLE = 128
_ANSWER_COLUMNS = ("output", "strict", "lenient", "truncated")
_PUBLISHED = "published"
"""The key, in a W&B run's summary, of the digest of what has been sent to that run."""
_NO_ENTITY = re.compile(r"\bentity \S+ not found", re.IGNORECASE)
_REFUSED = re.compile(r"\b40[13]\b|relogin|not logged in|permission denied|unauthorized", re.IGNORECASE)


class SentRun(BaseModel):
    arm: str
    seed: int
    id: str
    """Its id on W&B, which is its own unless a run with that id was deleted there."""


class Publication(BaseModel):
    """What was published, or in a dry run what would be."""

    title: str
    runs: list[SentRun]
    unfinished: int
    """How many runs are left out."""
    url: str | None = None
    share_url: str | None = None
    entity: str | None
    project: str


def publish_study(
    folder: Path, target: WandbTarget, *, title: str | None = None, dry_run: bool = False, share: bool = False
) -> JsonObject:
    """Returns the `Publication`, as --json prints it."""
    with opened(folder) as records:
        study = analyse(records)
        title = title or _default_title(study)
        if not study.ended:
            raise InputError(f"{folder} has no finished run to publish.")
        if len(title) > _MAX_TITLE:
            raise InputError(f"A title has at most {_MAX_TITLE} characters.")
        with _folder_for_the_client() as temporary:
            wandb = import_wandb(Path(temporary))
            target = replace(target, entity=target.entity or configured_entity())
            reference = find_reference(study, folder)
            if dry_run:
                _wandb_report(study, reference, replace(target, entity=target.entity or "your-entity"), title, ids={})
                return _publication(study, target, title, ids={}).model_dump()
            require_login()
            with _failures_explained(wandb):
                return _send_study(wandb, study, reference, target, title, Path(temporary), share=share).model_dump()


def describe_publication(printed: JsonObject) -> str:
    """Says in words what `publish_study` returned."""
    publication = Publication.model_validate(printed)
    left_out = f" {publication.unfinished} unfinished runs are left out." if publication.unfinished else ""
    if publication.url is None:
        place = f"the project {publication.project} of {publication.entity or 'your default entity'}"
        what = f"the summary, the report '{publication.title}' and these runs"
        lines = [f"Dry run.{left_out} It would send {what} to {place}:"]
        lines += [f"  {run.arm} seed {run.seed}" for run in publication.runs]
    else:
        lines = [f"Published {len(publication.runs)} runs.{left_out}", f"The report is {publication.url}"]
        if publication.share_url:
            lines.append(f"Anyone with this link can read the report and its project: {publication.share_url}")
    return "\n".join(lines)


def summary_run_id(title: str) -> str:
    """The id of the W&B run that holds a report's figures and summary."""
    return digest_of_value(title)[:12]


def _default_title(study: Study) -> str:
    """A title that neither more seeds nor another clone would change, since a report is found again by its title."""
    first = study.first
    title = f"klrepro {study_folder(first.study, first.base)}"
    return f"{title} {digest_of_value(first.settings)[:6]}" if first.settings else title


def _folder_for_the_client() -> AbstractContextManager[str]:
    """A temporary folder. The client's own logs go with it, and so does any token in them.

    The client sends the folder's name with each artifact, so it is not under TMPDIR, which often holds a user's name.
    """
    parent = "/tmp" if os.access("/tmp", os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="klrepro-", dir=parent, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _failures_explained(wandb: Any) -> Iterator[None]:
    try:
        yield
    except KlreproError:
        raise
    except Exception as error:  # the client raises its own types, its service's and plain ones
        if missing := _NO_ENTITY.search(str(error)):
            raise InputError(f"W&B says: {missing[0]}. Check --entity, or else WANDB_ENTITY.") from error
        if _REFUSED.search(str(error)):
            raise InputError(f"W&B refused the login, or its access to this project. {HOW_TO_LOG_IN}") from error
        raise KlreproError(
            f"W&B did not take everything ({brief(error)})\nPublish again: it goes on from what W&B has."
        ) from error
    finally:
        wandb.teardown()


def _ended_runs(study: Study) -> list[RunResult]:
    return [run for runs in study.ended.values() for run in runs]


def _publication(study: Study, target: WandbTarget, title: str, ids: Mapping[str, str]) -> Publication:
    runs = []
    for run in _ended_runs(study):
        run_id = run.manifest.run_id
        runs.append(SentRun(arm=run.arm, seed=run.manifest.seed, id=ids.get(run_id, run_id)))
    unfinished = len(study.runs) + len(study.not_started) - len(runs)
    return Publication(title=title, runs=runs, unfinished=unfinished, entity=target.entity, project=target.project)


def _send_study(
    wandb: Any, study: Study, reference: Summary | None, target: WandbTarget, title: str, folder: Path, *, share: bool
) -> Publication:
    target = replace(target, entity=target.entity or wandb.Api().default_entity)
    if not target.entity:
        raise InputError("This login has no default entity. Name one with --entity.")
    ids = _send_runs(wandb, study, target)
    ids[summary_run_id(title)] = _send_summary(wandb, study, reference, target, title, folder)

    report = _wandb_report(study, reference, target, title, ids)
    stored_reports = wandb.Api().reports(f"{target.entity}/{target.project}")
    report.id = next((stored.id for stored in stored_reports if stored.display_name == title), "")
    report.save()

    publication = _publication(study, target, title, ids)
    publication.url = report.url
    if share:
        publication.share_url = report.enable_share_link()
    return publication


def _send_runs(wandb: Any, study: Study, target: WandbTarget) -> dict[str, str]:
    """Sends the runs that have ended, and returns their ids on W&B, by their own."""
    runs = _ended_runs(study)
    ids = {}
    for number, run in enumerate(runs, 1):
        say(f"Sending run {number}/{len(runs)}: {run.arm} seed {run.manifest.seed}")
        run_id = run.manifest.run_id
        ids[run_id] = _send_run(wandb, run, target, answers=[] if study.hides_test else _answers_before_and_after(run))
        if ids[run_id] != run_id:
            say(f"Its run {run_id} was deleted on W&B, so it is {ids[run_id]} there.")
    return ids


def _answers_before_and_after(run: RunResult) -> list[list[object]]:
    rows = []
    for before, after in zip(answer_rows(run, 0), answer_rows(run, len(run.test) - 1), strict=True):
        _id, _gold, *cells_after = after
        rows.append([_encodable(cell) for cell in before + cells_after])
    return rows


def _encodable(cell: object) -> object:
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def _send_run(wandb: Any, result: RunResult, target: WandbTarget, answers: list[list[object]]) -> str:
    """Sends a run's steps and its answers, and returns its id on W&B."""
    columns = ["id", "gold"]
    for when in ("before", "after"):
        columns += [f"{name}_{when}" for name in _ANSWER_COLUMNS]

    def send_answers(run: Any) -> None:
        # A table in the summary replaces the one before it. Each logged one would stay, at a step of its own.
        for number, start in enumerate(range(0, len(answers), _MAX_TABLE_ROWS), 1):
            table = wandb.Table(columns=columns, data=answers[start : start + _MAX_TABLE_ROWS])
            run.summary[numbered("answers", number)] = table

    opening = partial(open_record, result.record, target)
    return _send_once(opening, answers, send_answers, always=lambda run: send_news(result.record, run, run.step))


def _send_summary(
    wandb: Any, study: Study, reference: Summary | None, target: WandbTarget, title: str, folder: Path
) -> str:
    """Sends summary.json and the figures as a run of their own, and returns its id on W&B."""
    summary = summarise(study, reference)
    write_json(folder / SUMMARY, summary)
    figures = {folder / f"{chart.name}.png": chart for chart in _shared_report(study, reference).charts}
    for path, chart in figures.items():
        write_atomically(path, render_chart(chart, ["png"])["png"])

    def send(run: Any) -> None:
        run.log({_figure_key(chart): wandb.Image(str(path), caption=chart.caption) for path, chart in figures.items()})
        artifact_name = re.sub(r"[^\w.-]", "-", f"{title}-summary", flags=re.ASCII)[-_MAX_TITLE:]
        artifact = wandb.Artifact(artifact_name, type="summary")
        artifact.add_file(str(folder / SUMMARY), name=SUMMARY)
        run.log_artifact(artifact).wait()

    name = str(study_folder(study.first.study, study.first.base))
    about = RunLabels(name=f"{name}-summary", group=name, job_type="summary")
    content = [summary, [(chart.name, chart.caption, digest_of_file(path)) for path, chart in figures.items()]]
    return _send_once(partial(open_run, target, summary_run_id(title), about), content, send)


def _send_once(
    opening: Callable[[], AbstractContextManager[Any]],
    content: object,
    send: Callable[[Any], None],
    always: Callable[[Any], object] | None = None,
) -> str:
    """Calls `send` unless the run's summary says that it has this `content`. Returns the run's id."""
    digest = digest_of_value(content)
    with opening() as run:
        if always:
            always(run)
        id = run.id
        is_new = run.summary.get(_PUBLISHED) != digest
        if is_new:
            run.summary[_PUBLISHED] = "in part"
            send(run)
    if is_new:  # only closing the run shows that the uploads arrived
        with opening() as run:
            run.summary[_PUBLISHED] = digest
    return id


def _shared_report(study: Study, reference: Summary | None) -> Report:
    """The report without the sections that quote the user's own settings, which may hold paths."""
    report = build_report(study, reference)
    sections = [section for section in report.sections if section.name not in _SECTIONS_KEPT_LOCAL]
    # Links to the contents and to the figure's file would lead nowhere on W&B.
    return replace(report, sections=sections, lists_contents=False, figure=None)


def _wandb_report(
    study: Study, reference: Summary | None, target: WandbTarget, title: str, ids: Mapping[str, str]
) -> Any:
    """Builds the report as W&B takes it. `ids` gives the runs' ids on W&B, where they are not their own."""
    import wandb_workspaces.reports.v2 as wr

    def runset(name: str, run_ids: Sequence[str]) -> Any:
        """Selects runs by id, so that other runs in the project stay out."""
        ids_on_wandb = [ids.get(id, id) for id in run_ids]
        return wr.Runset(name=name, filters=f"Metric('ID') in {ids_on_wandb}")

    report = _shared_report(study, reference)
    blocks = [wr.MarkdownBlock(_opening(study, report))]
    for section in report.sections:
        blocks.append(wr.H2(one_line(section.title)))
        if text := section_as_markdown(section):
            blocks.append(wr.MarkdownBlock(text))
        if section.charts:
            figures = [_figure_panel(wr, chart) for chart in section.charts]
            blocks.append(_grid(wr, [runset("Figures", [summary_run_id(title)])], figures))
    if study.trains:
        arms = [runset(arm, [run.manifest.run_id for run in runs]) for arm, runs in study.ended.items()]
        plots = [_line_plot(wr, metric, label) for metric, label in _LIVE_PANELS.items()]
        blocks += [wr.H2("Live panels"), _grid(wr, arms, plots)]
    description = one_line(report.title)
    return wr.Report(entity=target.entity, project=target.project, title=title, description=description, blocks=blocks)


def _opening(study: Study, report: Report) -> str:
    """All that report.md has between its title and its sections."""
    without_sections = text_files(study, replace(report, sections=[]))[MARKDOWN]
    _title, _, opening = without_sections.strip().partition("\n")
    return opening.strip()


def _figure_key(chart: Chart) -> str:
    return f"figures/{chart.name}"


def _figure_panel(wr: Any, chart: Chart) -> Any:
    return wr.MediaBrowser(title=chart.caption, media_keys=[_figure_key(chart)], num_columns=1)


def _line_plot(wr: Any, metric: str, title: str) -> Any:
    grouping = {"groupby": wr.Config("arm"), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    x = "epoch" if metric.startswith("test/") else "step"
    return wr.LinePlot(title=f"{title}: mean and range of seeds", x=x, y=[metric], **grouping)


def _grid(wr: Any, runsets: list[Any], panels: list[Any]) -> Any:
    for place, panel in enumerate(panels):
        row, column = divmod(place, 2)
        panel.layout = wr.Layout(x=column * _PANEL_WIDTH, y=row * _PANEL_HEIGHT, w=_PANEL_WIDTH, h=_PANEL_HEIGHT)
    return wr.PanelGrid(runsets=runsets, panels=panels)
