"""What a report is made of. All text is plain: the templates escape it and lay it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes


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


@dataclass(frozen=True)
class Report:
    title: str
    finding: str
    cautions: Sequence[str]
    sections: Sequence[Section]

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts]
