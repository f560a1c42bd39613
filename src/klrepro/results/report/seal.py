"""What a stored report says, and whether it was edited since it was written."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

from markdown_it import MarkdownIt
from pydantic import BaseModel

from klrepro.record.study_folder import SUMMARY
from klrepro.results.analysis.summary import Summary
from klrepro.results.report.parts import Report
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_file, digest_of_value, read_json, visible, write_atomically, write_json
from klrepro.util.terminal import say

SEAL = "report"
"""The summary's key for its `Seal`."""

_PROSE_KEYS = ("reason", "observed", "caveats", "note")
_EDITED = "edited"
_WRITTEN = ".written.json"
_TEXTS = ("report.md", "report.html", "tables/main.csv", "tables/main.tex")


@dataclass(frozen=True)
class StoredRow:
    line: int
    cells: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Page:
    words: list[str] = field(default_factory=list)
    """The words include where each link leads, since that is part of what the page says."""
    tables: list[list[StoredRow]] = field(default_factory=list)
    """Each table begins with its header."""

    @property
    def checksum(self) -> str:
        return digest_of_value(self.words)


class Seal(BaseModel):
    tables: list[str]
    """The tables' names, in the report's order."""
    checksums: dict[str, str]
    """The checksum of each file's text, by the file's name. That of the summary covers its prose."""
    about_the_post: bool


def read_page(name: str, text: str) -> Page:
    if name.endswith(".html"):
        return _HtmlReader(text).page
    if name.endswith(".md"):
        return Page(text.split(), _markdown_tables(text))
    return Page(text.split())


def sealed(summary: Summary, report: Report, files: Mapping[str, str]) -> Summary:
    checksums = {name: read_page(name, text).checksum for name, text in files.items() if not name.endswith(".csv")}
    seal = Seal(
        tables=[table.name for table in report.tables],
        checksums=checksums | {SUMMARY: checksum_of_prose(summary)},
        about_the_post=report.about_the_post,
    )
    return summary | {SEAL: seal.model_dump()}


def checksum_of_prose(summary: Summary) -> str:
    items = [*summary["claims"], *summary["comparisons"]]
    return digest_of_value([[item.get(key) for key in _PROSE_KEYS] for item in items])


def without_prose(summary: Summary) -> Summary:
    """The summary without its seal and its sentences, which may be reworded."""
    numbers = {key: value for key, value in summary.items() if key != SEAL}
    for key in ("claims", "comparisons"):
        if key in summary:
            numbers[key] = [_without_prose_keys(item) for item in summary[key]]
    return numbers


def note_written(folder: Path) -> None:
    """Notes the digests of the report's files, so that `keep_edited` can tell which have changed since."""
    write_json(folder / _WRITTEN, _digests(folder))


def keep_edited(folder: Path) -> None:
    """Copies aside the files that may hold a user's edits, before a report replaces them."""
    for path in _edited(folder):
        copy = folder / _EDITED / f"{path.stem}-{digest_of_file(path)[:8]}{path.suffix}"
        if not copy.exists():
            write_atomically(copy, path.read_bytes())
            say(f"{path} may hold edits of yours, so it is kept as {copy}")


def _without_prose_keys(item: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in item.items() if key not in _PROSE_KEYS}


def _edited(folder: Path) -> list[Path]:
    if written := _read_if_whole(folder / _WRITTEN):
        return [folder / name for name, digest in _digests(folder).items() if written.get(name, digest) != digest]
    # Without a note of what was written, only the summary's checksums can show that a text is untouched.
    seal = _read_if_whole(folder / SUMMARY).get(SEAL)
    checksums = seal.get("checksums", {}) if isinstance(seal, dict) else {}
    edited = []
    for name in _TEXTS:
        path = folder / name
        if path.is_file() and read_page(name, path.read_text("utf-8", "replace")).checksum != checksums.get(name):
            edited.append(path)
    return edited


def _digests(folder: Path) -> dict[str, str]:
    files: list[Path] = []
    for pattern in (*_TEXTS, SUMMARY, "figures/*.*"):
        files += visible(folder, pattern)
    return {path.relative_to(folder).as_posix(): digest_of_file(path) for path in files if path.is_file()}


def _read_if_whole(path: Path) -> dict[str, object]:
    """Reads a JSON file, and takes a missing or damaged one as empty."""
    with contextlib.suppress(OSError, InputError):
        return read_json(path)
    return {}


def _markdown_tables(text: str) -> list[list[StoredRow]]:
    tables: list[list[StoredRow]] = []
    tokens = MarkdownIt().enable("table").parse(text)
    for place, token in enumerate(tokens):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append(StoredRow(token.map[0] + 1 if token.map else 0))
        elif token.type in ("th_open", "td_open"):
            tables[-1][-1].cells.append("".join(part.content for part in tokens[place + 1].children or []))
    return tables


class _HtmlReader(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.page = Page()
        self.cells: list[str] = []
        self.is_in_a_cell = False
        self.feed(text)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            address = dict(attrs).get("href")
            if address and not address.startswith("#"):
                self.page.words.append(address)
        elif tag == "table":
            self.page.tables.append([])
        elif tag == "tr" and self.page.tables:
            self.cells = []
            self.page.tables[-1].append(StoredRow(self.getpos()[0], self.cells))
        elif tag in ("th", "td"):
            self.cells.append("")
            self.is_in_a_cell = True

    def handle_endtag(self, tag: str) -> None:
        if tag in ("th", "td"):
            self.is_in_a_cell = False

    def handle_data(self, data: str) -> None:
        if self.cdata_elem in ("style", "script"):
            return
        self.page.words.extend(data.split())
        if self.is_in_a_cell and self.cells:
            self.cells[-1] += data
