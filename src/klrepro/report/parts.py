"""What a report is made of. All text is plain: the templates escape it and lay it out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from matplotlib.axes import Axes


class Link(str):
    """Text that leads to a web page. It can stand in any cell of a table."""

    url: str
    """Empty for what is no web address, such as a script."""

    def __new__(cls, text: str, url: str = "") -> "Link":
        link = super().__new__(cls, text)
        link.url = quote(url, safe="%/:?=&#+@,") if url.startswith(("https://", "http://")) else ""
        return link


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass(frozen=True)
class Chart:
    """One panel at the width of a paper's column. It is drawn only when its files are written."""

    name: str
    caption: str
    draw: Callable[[Axes], None]


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    command: str = ""
    notes: Sequence[str] = ()
    """A list, below the text."""

    @property
    def anchor(self) -> str:
        """As code hosts derive it from a Markdown heading."""
        return re.sub(r"[^\w -]", "", self.title.lower()).replace(" ", "-")


@dataclass(frozen=True)
class Report:
    title: str
    finding: str
    """The opening paragraph, as plain text."""
    cautions: Sequence[str]
    sections: Sequence[Section]
    sources: Sequence[Link] = ()
    lists_contents: bool = True

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts]
