"""What a report is made of. All text is plain: the templates escape it and lay it out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

if TYPE_CHECKING:  # Matplotlib is slow to import
    from matplotlib.axes import Axes


class Link(str):
    """Text that leads to a web page. It can stand in any cell of a table."""

    url: str
    """It is empty if what was given is no web address, such as a script."""

    def __new__(cls, text: str, url: str = "") -> "Link":
        link = super().__new__(cls, text)
        link.url = quote(url, safe="%/:?=&#+@,") if url.startswith(("https://", "http://")) else ""
        return link


class Count(str):
    """A number of problems, which in report.html leads to their list."""

    choice: str
    """The filters that select those problems, as the answer browser keeps them in the address."""

    def __new__(cls, count: float, **choice: object) -> "Count":
        cell = super().__new__(cls, f"{count:,.0f}")
        cell.choice = urlencode(choice)
        return cell


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    name: str = ""
    """The name by which `verify` recomputes the table."""
    prose_columns: Sequence[int] = ()
    """The columns that may be reworded, and so are not recomputed."""


@dataclass(frozen=True)
class Chart:
    """One panel at the width of a paper's column. It is drawn only when its files are written."""

    name: str
    caption: str
    draw: Callable[["Axes"], None]
    is_wide: bool = False
    """Whether it takes a page's width. It then divides its axes into panels, and sets its own height."""


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    command: str = ""
    notes: Sequence[str] = ()
    """The items of a list below the text."""
    folded: bool = False
    name: str = ""
    """The name of the section's template."""

    @property
    def anchor(self) -> str:
        """The title's link target, as code hosts derive it from a Markdown heading."""
        return re.sub(r"[^\w -]", "", self.title.lower()).replace(" ", "-")


@dataclass(frozen=True)
class Opening:
    """What every report shows below its question. A text that a study lacks is empty."""

    what_ran: str
    verdicts: str
    credit: str
    """The words that mark the finding as the author's."""
    finding: str
    untested: str
    """That the post's claim is not tested, in a study that is about the post."""
    table: Table
    cautions: Sequence[str]


@dataclass(frozen=True)
class Report:
    title: str
    """The study's question."""
    opening: Opening
    sections: Sequence[Section]
    sources: Sequence[Link] = ()
    lists_contents: bool = True
    figure: Chart | None = None
    """One of the sections' charts, which is shown below the opening instead."""
    about_the_post: bool = True

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts]

    @property
    def tables(self) -> list[Table]:
        """The tables that are shown: one without rows is left out."""
        of_sections = [table for section in self.sections for table in section.tables]
        return [table for table in (self.opening.table, *of_sections) if table.rows]
