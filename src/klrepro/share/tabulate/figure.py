"""Both scores by steps and by samples. Rows on different problems never share a panel."""

import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from klrepro.record.scores import SCORES
from klrepro.report.drawing import Style, percent_axis, render_figure, styles_for
from klrepro.report.escaping import one_line

Row = dict[str, Any]

_COSTS = {"steps": "Training steps", "samples": "Training samples generated"}
_PAGE_INCHES, _PANELS_INCHES, _LINE_INCHES = 7.0, 4.0, 0.14
_PAGE_CHARACTERS, _SAMPLE_CHARACTERS = 110, 7  # in a row of the legend; and of that, each entry's sample of its line


def figure_files(found: dict[str, Any]) -> dict[str, bytes]:
    return {f"figure.{format}": content for format, content in render_figure(partial(draw, found["rows"])).items()}


def draw(rows: Sequence[Row], figure: Figure) -> None:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["problems"], []).append(row)
    styles = styles_for(row["label"] for row in rows)
    legends = [_legend(group) for group in groups.values()]
    heights = [_PANELS_INCHES + _LINE_INCHES * lines for _, _, lines in legends]
    figure.set_size_inches(_PAGE_INCHES, sum(heights))
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights).flat
    for part, group, (labels, columns, _) in zip(parts, groups.values(), legends, strict=True):
        _panels(part, group, styles)
        handles = [Line2D([], [], **styles[row["label"]]) for row in group]
        legend = part.legend(handles, "-" * len(labels), loc="outside lower center", ncols=columns, frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):  # legend() drops what starts with _
            text.set_text(label)


def _panels(part: SubFigure, rows: Sequence[Row], styles: dict[str, Style]) -> None:
    """The title says what was tested, so that a small study's curve cannot pass for the claim's when it is copied."""
    models = ", ".join(dict.fromkeys(row["model"] for row in rows))
    split = rows[0].get("split", "test")
    title = f"Model: {models}. {split.capitalize()}: {rows[0]['n']:,} {rows[0]['dataset']} problems."
    part.suptitle(_drawable(title), fontsize=8)
    grid = part.subplots(len(SCORES), len(_COSTS), sharex="col", sharey=True)
    for score, line in zip(SCORES, grid, strict=True):
        for cost, axes in zip(_COSTS, line, strict=True):
            for row in rows:
                _curve(axes, row, cost, score, styles[row["label"]])
            axes.set_xlabel(_COSTS[cost])
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10), integer=True, min_n_ticks=1))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(axis="y", alpha=0.3, linewidth=0.5)
    for score, line in zip(SCORES, grid, strict=True):  # once all are drawn, since they share their limits
        for axes in line:
            percent_axis(axes, f"{score.capitalize()} {split} accuracy")
            axes.label_outer()


def _curve(axes: Axes, row: Row, cost: str, score: str, style: Style) -> None:
    spent, scores, intervals = ([epoch[key] for epoch in row["epochs"]] for key in (cost, score, f"{score}_interval"))
    low, high = zip(*intervals, strict=True)
    axes.plot(spent, scores, **style)
    if spent[-1]:
        axes.fill_between(spent, low, high, color=style["color"], alpha=0.08, linewidth=0)
    else:  # a band over one point has no width
        axes.vlines(0, low[0], high[0], color=style["color"], alpha=0.4)


def _legend(rows: Sequence[Row]) -> tuple[list[str], int, int]:
    """Its labels, its columns, and its height in lines."""
    labels = [_drawable(row["label"]) for row in rows]
    columns = min(len(rows), max(1, _PAGE_CHARACTERS // (_SAMPLE_CHARACTERS + max(map(len, labels)))))
    return labels, columns, -(-sum(1 + label.count("\n") for label in labels) // columns)


def _drawable(text: str) -> str:
    """Wrapped. A character that the font lacks is given by its number, since all such would be the same empty box."""
    known = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    spelt = "".join(char if ord(char) in known else f"(U+{ord(char):04X})" for char in one_line(text))
    return textwrap.fill(spelt, _PAGE_CHARACTERS - _SAMPLE_CHARACTERS)
