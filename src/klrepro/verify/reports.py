"""The stored reports and tables against the recomputed ones. The pictures are not compared."""

import difflib
import html
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import judge_claims
from klrepro.report.browser import answer_rows, unpack
from klrepro.report.content import build_report
from klrepro.report.render import HTML, as_html, text_files
from klrepro.verify.versions import ReportVersion

_PICTURE = re.compile(r"(?<=data:image/png;base64,)[A-Za-z0-9+/=]+")
_BROWSER = re.compile(r"<h2>Answers</h2>\n.*</script>\n", re.DOTALL)
_CHUNK = re.compile(r'data-arm="([^"]*)" data-seed="(\d+)" data-epoch="(\d+)">([^<]*)<')


def report_faults(
    folder: Path, study: Study, reference: Summary | None, earlier: ReportVersion | None = None
) -> Iterator[str]:
    report = build_report(study, reference, list(map(earlier.claim, judge_claims(study))) if earlier else None)
    for name, computed in (text_files(study, report) | {HTML: as_html(report, {}, None)}).items():
        path = folder / name
        if not path.exists():
            yield f"{path} is missing."
            continue
        stored = path.read_text(encoding="utf-8", errors="replace")
        if name == HTML:
            yield from _browser_faults(path, stored, study)
            stored = _PICTURE.sub("", _BROWSER.sub("", stored))
        if earlier:
            stored, computed = _without_changes(stored, earlier), _without_changes(computed, earlier)
        yield from _line_faults(path, stored.splitlines(), computed.splitlines())


def _without_changes(text: str, version: ReportVersion) -> str:
    """Lines are emptied and not removed, so that a fault keeps its line number."""
    sections, paragraphs = "|".join(version.changed_sections), "|".join(version.changed_paragraphs)
    changed = rf"^(## |<h2>)({sections})(</h2>)?$(\n(?!## |<h2>).*)*|^(<p>)?({paragraphs}).*"
    return re.sub(changed, lambda found: "\n" * found[0].count("\n"), text, flags=re.MULTILINE)


def _line_faults(path: Path, stored: list[str], computed: list[str]) -> Iterator[str]:
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, stored, computed, False).get_opcodes():
        if kind != "equal":
            has, should = " ".join(stored[start:end]), " ".join(computed[new_start:new_end])
            first = next((place for place, (a, b) in enumerate(zip(has, should, strict=False)) if a != b), 0)
            window = slice(max(0, first - 30), first + 50)
            yield f"{path}, line {start + 1}: it has {has[window]!r} where the records give {should[window]!r}."


def _browser_faults(path: Path, page: str, study: Study) -> Iterator[str]:
    runs = {(run.arm, run.manifest.seed): run for run in study.runs}
    for arm, seed, epoch, packed in _CHUNK.findall(page):
        place, run = f"{path}, answers of {arm}, seed {seed}, epoch {epoch}", runs.get((html.unescape(arm), int(seed)))
        if run is None or int(epoch) >= len(run.test):
            yield f"{place}: the records have no such evaluation."
            continue
        try:
            shown = list(unpack(packed))
        except (OSError, EOFError, ValueError, TypeError, zlib.error):
            shown = []
        if shown != (rows := answer_rows(run, int(epoch))):
            first = next((row[0] for row, other in zip(rows, shown, strict=False) if row != other), "their number")
            yield f"{place}: they differ from the records, first in {first}."
