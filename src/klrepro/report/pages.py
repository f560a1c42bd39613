"""What a stored report says: its text and its tables. Layout, styles, scripts and pictures are left out."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from klrepro.util.digests import digest_of_value


@dataclass(frozen=True)
class StoredRow:
    line: int
    cells: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Page:
    words: list[str] = field(default_factory=list)
    """With where each link leads, which is part of what it says."""
    tables: list[list[StoredRow]] = field(default_factory=list)
    """Each begins with its header."""

    @property
    def checksum(self) -> str:
        return digest_of_value(self.words)


def read_page(name: str, text: str) -> Page:
    if name.endswith(".html"):
        return _HtmlReader(text).page
    return Page(text.split(), _markdown_tables(text) if name.endswith(".md") else [])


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
        self.page, self.cells = Page(), list[str]()
        self.is_in_a_cell = False
        self.feed(text)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and not (address := dict(attrs).get("href") or "#").startswith("#"):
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
