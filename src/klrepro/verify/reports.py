"""What the stored reports and tables say, against the recomputed ones. Layout, styles and pictures may differ."""

import csv
import difflib
import html
import re
import zlib
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.report.browser import answer_rows, unpack
from klrepro.report.content import build_report
from klrepro.report.render import HTML, as_html, text_files
from klrepro.util.text import decode_text
from klrepro.verify.versions import ReportVersion

_BROWSER = re.compile(r'<h2( id="browser")?>Answers</h2>\n.*</script>\n', re.DOTALL)
_LINK_TO_THE_BROWSER = ">The model's answers<"
_CHUNK = re.compile(r'data-arm="([^"]*)" data-seed="(\d+)" data-epoch="(\d+)">([^<]*)<')

_Content = list[tuple[int, str]]
"""Pieces of text, each with the number of its line."""


def report_faults(
    folder: Path, study: Study, reference: Summary | None, earlier: ReportVersion | None = None, has_html: bool = True
) -> Iterator[str]:
    report = (earlier.report if earlier else build_report)(study, reference)
    files = text_files(study, report, has_html) | ({HTML: as_html(report, {}, None)} if has_html else {})
    if earlier:
        files["tables/main.tex"] = earlier.latex_table(study)
    for name, computed in files.items():
        path = folder / name
        if not path.exists():
            yield f"{path} is missing."
            continue
        stored = decode_text(path.read_bytes(), path, errors="replace").replace("\r\n", "\n")
        if name == HTML:
            yield from _browser_faults(path, stored, study)
            stored = _BROWSER.sub("", stored).replace(_LINK_TO_THE_BROWSER, "><", 1)
        yield from _differences(path, *(_without_changes(_content(name, text), earlier) for text in (stored, computed)))


class _PageText(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.pieces: _Content = []
        self.feed(page)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        """Where a link leads is part of what it says."""
        if tag == "a" and not (address := dict(attrs).get("href") or "#").startswith("#"):
            self.pieces.append((self.getpos()[0], address))

    def handle_data(self, data: str) -> None:
        if data.strip() and self.cdata_elem not in ("style", "script"):
            self.pieces.append((self.getpos()[0], "## " * (self.lasttag == "h2") + data))


def _content(name: str, text: str) -> _Content:
    pieces = _PageText(text).pieces if name == HTML else list(enumerate(text.splitlines(), 1))
    if name.endswith(".csv"):
        pieces = [(number, str(cells)) for number, line in pieces for cells in csv.reader([line]) if cells]
    return [(number, " ".join(piece.split())) for number, piece in pieces if piece.strip()]


def _without_changes(content: _Content, version: ReportVersion | None) -> _Content:
    kept, section = [], ""
    for number, piece in content:
        section = piece.removeprefix("## ") if piece.startswith("## ") else section
        if not (version and (section in version.changed_sections or piece.startswith(version.changed_paragraphs))):
            kept.append((number, piece))
    return kept


def _differences(path: Path, stored: _Content, computed: _Content) -> Iterator[str]:
    old, new = ([piece for _, piece in content] for content in (stored, computed))
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if kind != "equal":
            has, should = " ".join(old[start:end]), " ".join(new[new_start:new_end])
            first = next((place for place, (a, b) in enumerate(zip(has, should, strict=False)) if a != b), 0)
            window, line = slice(max(0, first - 30), first + 50), stored[min(start, len(old) - 1)][0] if old else 1
            yield f"{path}, line {line}: it has {has[window]!r} where the records give {should[window]!r}."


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
