"""Writes a study's summary, figures, tables and reports beside its records."""

import base64
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape

from klrepro.record.scores import SCORES
from klrepro.record.study_folder import SUMMARY
from klrepro.results.analysis.finding import note_finding
from klrepro.results.analysis.study import Study, analyse
from klrepro.results.analysis.summary import Summary, find_reference
from klrepro.results.report.browser import Browser, build_browser
from klrepro.results.report.content import build_report, report_on
from klrepro.results.report.drawing import render_chart
from klrepro.results.report.escaping import markdown_text, one_line
from klrepro.results.report.exports import main_table_as_csv, main_table_as_latex
from klrepro.results.report.parts import Chart, Report, Section
from klrepro.results.report.results import Results
from klrepro.results.report.seal import SEAL, keep_edited, note_written, sealed
from klrepro.util.errors import InputError, unknown_name
from klrepro.util.files import write_atomically, write_json
from klrepro.util.terminal import table

HTML = "report.html"
MARKDOWN = "report.md"
CSV = "tables/main.csv"
LATEX = "tables/main.tex"
IN_THE_ARCHIVE = "The model's answers are in the archive."

_TERMINAL_HEADER = ("Arm", "Strict", "Lenient")
_HERE = Path(__file__).parent
_TEMPLATES = Environment(
    loader=FileSystemLoader(_HERE),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    autoescape=select_autoescape(["html.j2"]),
)
_TEMPLATES.filters |= {"text": markdown_text, "one_line": one_line}
_TEMPLATES.globals["in_the_archive"] = IN_THE_ARCHIVE


def write_reports(study_folder: Path, questions: Mapping[str, str] | None = None) -> Summary:
    """Writes every file of the report. `questions`, the test problems by id, go into report.html only."""
    study = analyse(study_folder)
    results = Results.of(study, find_reference(study, study_folder))
    report = report_on(results)
    keep_edited(study_folder)
    with ThreadPoolExecutor(1) as pool:  # the browser's time goes on gzip, which runs beside Python
        browser = pool.submit(build_browser, study, questions or {})
        pngs = {chart.name: _write_chart(chart, study_folder / "figures") for chart in report.charts}
    files = text_files(study, report) | {HTML: as_html(report, pngs, browser.result())}
    summary = write_sealed(study_folder, results, report, files)
    note_written(study_folder)
    if study.finding:
        note_finding(study_folder, study.finding)
    return summary


def write_sealed(folder: Path, results: Results, report: Report, files: Mapping[str, str]) -> Summary:
    """Writes the files, and then the summary with their checksums."""
    for name, text in files.items():
        write_atomically(folder / name, text)
    as_stored = {name: text.encode(errors="backslashreplace").decode() for name, text in files.items()}
    summary = sealed(results.summary.as_object(), report, as_stored)
    write_json(folder / SUMMARY, summary)
    return summary


def write_figure(study_folder: Path, path: Path) -> None:
    study = analyse(study_folder)
    charts = {chart.name: chart for chart in build_report(study, find_reference(study, study_folder)).charts}
    if path.stem not in charts:
        raise InputError(unknown_name("figure", path.stem, charts))
    write_atomically(path, render_chart(charts[path.stem])[path.suffix[1:]])


def text_files(study: Study, report: Report, has_html: bool = True) -> dict[str, str]:
    return {
        MARKDOWN: _TEMPLATES.get_template("report.md.j2").render(report=report, has_html=has_html),
        CSV: main_table_as_csv(study),
        LATEX: main_table_as_latex(study),
    }


def as_html(report: Report, pngs: Mapping[str, str], browser: Browser | None) -> str:
    script = (_HERE / "browser.js").read_text()
    return _TEMPLATES.get_template(f"{HTML}.j2").render(
        report=report,
        pngs=pngs,
        browser=browser if browser and browser.chunks else None,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def section_as_markdown(section: Section) -> str:
    """The section's body, without its title and its figures."""
    macros: Any = _TEMPLATES.get_template("section.md.j2").module
    return macros.body(section, figures=False).strip("\n")


def headline(summary: Summary) -> str:
    """The few lines that the terminal shows of a summary that `write_reports` returned."""
    is_a_grid = any(candidate["cell"] for candidate in summary["choice"]["candidates"])
    if summary["hides_test"] or is_a_grid:
        return "\n".join(_lines_on_dev(summary))
    return "\n".join(_lines_on_test(summary) + _lines_on_claims(summary))


def _lines_on_test(summary: Summary) -> list[str]:
    if not summary["arms"]:
        return []
    rows = []
    for arm in summary["arms"]:
        ends = [arm["epochs"][0], arm["epochs"][-1]] if arm["gain"] else arm["epochs"]
        rows.append(_terminal_row(arm["arm"], *ends))
    if baseline := summary["baseline"]:
        label = f"{baseline['shots']}-shot"
        if summary["against_baseline"]:
            label += ", untrained"
        rows.append(_terminal_row(label, baseline))
    when = "before and after training" if any(arm["gain"] for arm in summary["arms"]) else "before training"
    return ["", f"Test accuracy, {when}:", table(_TERMINAL_HEADER, rows)]


def _lines_on_claims(summary: Summary) -> list[str]:
    if not summary[SEAL]["about_the_post"]:
        return []
    shown = [claim for claim in summary["claims"] if claim["id"] == "accuracy" or claim["verdict"] != "not tested"]
    return [f"The claim '{claim['id']}': {claim['verdict']}. {claim['reason']}" for claim in shown]


def _lines_on_dev(summary: Summary) -> list[str]:
    choice = summary["choice"]
    rows = [_terminal_row(candidate["arm"], candidate) for candidate in choice["candidates"]]
    lines = ["", "Dev accuracy, after training:", table(_TERMINAL_HEADER, rows)] if rows else []
    chosen = choice["best"][0] if choice["best"] and choice["is_final"] else None
    if chosen:
        lines.append(f"The best on dev is {chosen}.")
    if summary["hides_test"]:
        lines.append("Test scores are hidden. Once you have chosen, `klrepro report DIR --show-test` shows them.")
    elif chosen:
        end = next(arm["epochs"][-1] for arm in summary["arms"] if arm["arm"] == chosen)
        lines.append(f"Its test accuracy is {end['strict']:.1%} strict and {end['lenient']:.1%} lenient.")
    return lines


def _terminal_row(label: str, *evaluations: Mapping[str, float]) -> list[str]:
    row = [label]
    for score in SCORES:
        shares = " to ".join(f"{evaluation[score]:.1%}" for evaluation in evaluations)
        row.append(f"{score} {shares}")
    return row


def _write_chart(chart: Chart, folder: Path) -> str:
    """Writes the chart in every format, and returns its PNG in base64."""
    files = render_chart(chart)
    for format, content in files.items():
        write_atomically(folder / f"{chart.name}.{format}", content)
    return base64.b64encode(files["png"]).decode()
