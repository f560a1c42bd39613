"""The look that all figures share, and their files."""

import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from klrepro.results.report.parts import Chart
from klrepro.util.terminal import printable

# Okabe and Ito's colours. Each arm also has its own line and marker, so that arms stay apart in grey too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
GREY = "#777777"
_LINE_COLOURS = COLOURS[:-1]  # yellow is too pale for a line
_LINES = ("-", "--", "-.", ":")
_MARKERS = "os^DvPX*"

_MOST_NESTED = 6

_COLUMN_INCHES = 3.4
_PAGE_INCHES = 7.0
_PANEL_INCHES = 1.4
_MARGIN_INCHES = 0.4
_PANELS_A_ROW = 4
_PLOT_INCHES = 2.1
_LEGEND_ROW_INCHES = 0.15
_LEGEND_ROW_CHARACTERS = 58
LEGEND_SAMPLE_CHARACTERS = 7  # the room that an entry's sample of its line takes
_UNLABELLED = re.compile(r"|_(child|container)\d+|_no_?legend_")  # what Matplotlib calls an artist without a label
_LOOK: dict[Any, Any] = {
    "font.size": 8,
    "legend.fontsize": 7,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # names are text, whatever they contain
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}

Style = dict[str, Any]
"""Keyword arguments for Matplotlib."""


def styles_for(names: Iterable[str]) -> dict[str, Style]:
    """Gives each name a colour, a line and a marker, in the order in which the names first appear.

    Arms often have the same curve. Markers are hollow, and each arm is thinner than those that it is drawn over.
    """
    distinct = list(dict.fromkeys(names))
    styles = {}
    for place, name in enumerate(distinct):
        drawn_over_it = min(len(distinct) - 1 - place, _MOST_NESTED)
        styles[name] = {
            "color": _LINE_COLOURS[place % len(_LINE_COLOURS)],
            "linestyle": _LINES[place % len(_LINES)],
            "linewidth": 0.9 + 0.17 * drawn_over_it,
            "marker": _MARKERS[place % len(_MARKERS)],
            "markersize": 2.6 + 0.9 * drawn_over_it,
            "markeredgewidth": 0.7,
            "fillstyle": "none",
        }
    return styles


def thinner(style: Style) -> Style:
    """An arm's style for a chart that has a line for each of its runs."""
    return style | {"linewidth": 0.6 * style["linewidth"]}


def panels_in(axes: Axes, count: int) -> list[Axes]:
    """Replaces a wide chart's axes by rows of panels that share their scales."""
    figure = cast(Figure, axes.figure)
    axes.remove()
    columns = min(count, _PANELS_A_ROW)
    rows = math.ceil(count / columns)
    figure.set_size_inches(_PAGE_INCHES, _MARGIN_INCHES + _PANEL_INCHES * rows)
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat)
    for unused in panels[count:]:
        unused.remove()
    for lowest in panels[max(0, count - columns) : count]:
        lowest.tick_params(labelbottom=True)
    return panels[:count]


def percent_axis(axes: Axes, label: str) -> None:
    axes.set_ylabel(label)
    axes.set_ylim(0, min(1.02, max(0.05, axes.get_ylim()[1])))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def count_axis(axes: Axes, label: str) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def log_axis(axes: Axes, linear_below: float | None = None) -> None:
    if linear_below:
        axes.set_yscale("symlog", linthresh=linear_below)
    else:
        axes.set_yscale("log")
    low, high = axes.get_ylim()
    if low > 0 and high < 1000 * low:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def named_rows(axes: Axes, names: Sequence[str], label: str) -> None:
    axes.set_yticks(range(len(names)), map(printable, names))
    axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    axes.grid(False, axis="y")
    axes.grid(axis="x", alpha=0.3, linewidth=0.5)


def say_empty(axes: Axes, why: str) -> None:
    axes.text(0.5, 0.5, why, transform=axes.transAxes, ha="center", color=GREY)
    axes.set(xticks=[], yticks=[])


def render_chart(chart: Chart, formats: Sequence[str] = ("png", "pdf")) -> dict[str, bytes]:
    with matplotlib.rc_context(_LOOK):
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        axes.grid(axis="y", alpha=0.3, linewidth=0.5)
        axes.set_axisbelow(True)
        chart.draw(axes)
        if not chart.is_wide:
            legend_rows = _add_legend(figure, axes)
            figure.set_size_inches(_COLUMN_INCHES, _PLOT_INCHES + _LEGEND_ROW_INCHES * legend_rows)
        return {format: _save(figure, format) for format in formats}


def render_figure(draw: Callable[[Figure], None]) -> dict[str, bytes]:
    """Renders a figure of several panels, which sets its own size."""
    with matplotlib.rc_context(_LOOK):
        figure = Figure(layout="constrained")
        draw(figure)
        return {format: _save(figure, format) for format in ("png", "pdf")}


def legend_columns(labels: Sequence[str], row_characters: int) -> int:
    widest = LEGEND_SAMPLE_CHARACTERS + max(map(len, labels))
    return min(len(labels), max(1, row_characters // widest))


def _add_legend(figure: Figure, axes: Axes) -> int:
    """Adds a legend, in which lines with the same label share an entry, and returns how many rows it has."""
    # Matplotlib's own gathering drops every label that starts with an underscore, as an arm's name may.
    handles: list[Any] = [*axes.lines, *axes.patches, *axes.collections, *axes.containers]
    labelled = [handle for handle in handles if not _UNLABELLED.fullmatch(handle.get_label())]
    entries = {printable(handle.get_label()): handle for handle in labelled}
    if not entries:
        return 0
    columns = legend_columns(list(entries), _LEGEND_ROW_CHARACTERS)
    look: Style = {"loc": "outside lower center", "ncols": columns, "frameon": False, "columnspacing": 1}
    legend = figure.legend(entries.values(), ["-"] * len(entries), **look)
    for text, label in zip(legend.get_texts(), entries, strict=True):  # before 3.10, it drops them here too
        text.set_text(label)
    return math.ceil(len(entries) / columns)


def _save(figure: Figure, format: str) -> bytes:
    content = io.BytesIO()
    # Without dates and versions, the same records give the same files.
    metadata = dict.fromkeys(["Software"] if format == "png" else ["Creator", "Producer", "CreationDate"])
    figure.savefig(content, format=format, dpi=200, metadata=metadata)
    return content.getvalue()
