"""Writes a study's summary, figures and reports beside its records."""

import base64
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from klrepro.analysis.protocol import load_protocol
from klrepro.analysis.results import read_runs
from klrepro.analysis.summary import summarise
from klrepro.files import write_atomically, write_json
from klrepro.report.content import build_report
from klrepro.terminal import printable

# Markup, maths, and what a code host turns into a link. An underscore inside a word is none of these.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def write_reports(study_folder: Path) -> dict[str, Any]:
    """Returns the summary."""
    runs, protocol = read_runs(study_folder), load_protocol()
    report, summary = build_report(runs, protocol), summarise(runs, protocol)
    for name, png in report.figures.items():
        write_atomically(study_folder / "figures" / f"{name}.png", png)
    formats = {"report.html": _templates(autoescape=True), "report.md": _templates(finalize=_markdown_text)}
    for name, templates in formats.items():
        write_atomically(study_folder / name, templates.get_template(f"{name}.j2").render(report=report))
    write_json(study_folder / "summary.json", summary)
    return summary


def headline(summary: dict[str, Any]) -> str:
    lines = ["", "Test accuracy, before and after training:"]
    width = max((len(arm["arm"]) for arm in summary["arms"]), default=0)
    for arm in summary["arms"]:
        first, last = arm["epochs"][0], arm["epochs"][-1]
        changes = [f"{score} {first[score]:.1%} to {last[score]:.1%}" for score in ("strict", "lenient")]
        lines.append("  ".join(["", f"{arm['arm']:{width}}", *changes]))
    accuracy = summary["claims"][0]
    return "\n".join([*lines, f"The post's accuracy claim: {accuracy['verdict']}. {accuracy['reason']}"])


def _templates(**escaping: Any) -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True, **escaping
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment


def _markdown_text(value: Any) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(" ".join(str(value).split())))
