"""A tabulation, and how it looks as Markdown, LaTeX, CSV and a figure."""

import csv
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from pydantic import BaseModel

from klrepro.record.scores import SCORES, Score
from klrepro.results.analysis.arms import ArmEpoch, Gain, Gains
from klrepro.results.analysis.comparisons import Comparison
from klrepro.results.analysis.curves import CurvePoint
from klrepro.results.report.drawing import (
    LEGEND_SAMPLE_CHARACTERS,
    Style,
    legend_columns,
    percent_axis,
    render_figure,
    styles_for,
)
from klrepro.results.report.escaping import csv_text, csv_value, latex_table, markdown_text, one_line
from klrepro.results.report.parts import Section, Table
from klrepro.results.report.phrases import as_typed
from klrepro.results.report.render import section_as_markdown
from klrepro.results.report.results import grid_keys, interval_of, share_of
from klrepro.results.report.tables.scores import gain_cell, score_cell
from klrepro.results.statistics import Interval
from klrepro.util.files import JsonObject
from klrepro.util.wording import number, points

_COST_LABELS = {"steps": "Training steps", "samples": "Training samples generated"}
_PAGE_INCHES = 7.0
_PANELS_INCHES = 4.0
_LEGEND_LINE_INCHES = 0.14
_LEGEND_ROW_CHARACTERS = 110


@dataclass(frozen=True)
class TabulatedEpoch(ArmEpoch):
    steps: float
    """The steps made so far, as a mean over seeds."""


class TabulatedArm(BaseModel):
    label: str
    folder: str
    study: str
    arm: str
    model: str
    dataset: str
    n: int
    split: str
    cell: dict[str, object]
    problems: str
    """A digest, which is the same for rows that were tested on the same problems."""
    seeds: list[int]
    steps: float
    samples: float
    epochs: list[TabulatedEpoch]
    curve: list[CurvePoint]
    """Every evaluation, with those within an epoch."""
    gain: Gains | None
    """It is None for a model that was not trained."""

    def gain_in(self, score: Score) -> Gain | None:
        return getattr(self.gain, score) if self.gain else None


class Tabulation(BaseModel):
    """What `klrepro tabulate` found. Its fields are the keys of --json."""

    scorer_version: int
    split: str
    confidence: float
    rows: list[TabulatedArm]
    baseline: str | None
    comparisons: list[Comparison]
    notes: list[str]

    @property
    def varied_keys(self) -> list[str]:
        return grid_keys([row.cell for row in self.rows])

    def comparisons_of(self, label: str) -> dict[Score, Comparison]:
        """A row's comparisons with the baseline. There are none for the baseline, or for a row that is not paired."""
        return {comparison.score: comparison for comparison in self.comparisons if comparison.b == label}


@dataclass(frozen=True)
class _Legend:
    labels: list[str]
    columns: int

    @property
    def lines(self) -> int:
        return math.ceil(sum(1 + label.count("\n") for label in self.labels) / self.columns)


def output_files(tabulation: Tabulation) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {
        "table.md": _markdown(tabulation),
        "table.csv": _csv(tabulation),
        "table.tex": _latex(tabulation),
    }
    for format, content in render_figure(partial(draw, tabulation.rows)).items():
        files[f"figure.{format}"] = content
    return files


def as_markdown(printed: JsonObject) -> str:
    """Lays out what `tabulate` returned, as table.md has it."""
    return _markdown(Tabulation.model_validate(printed))


def draw(rows: Sequence[TabulatedArm], figure: Figure) -> None:
    """Draws four panels for each set of problems, since scores on different problems cannot be compared."""
    groups: dict[str, list[TabulatedArm]] = {}
    for row in rows:
        groups.setdefault(row.problems, []).append(row)
    styles = styles_for(row.label for row in rows)
    legends = [_legend_for(group) for group in groups.values()]
    heights = [_PANELS_INCHES + _LEGEND_LINE_INCHES * legend.lines for legend in legends]
    figure.set_size_inches(_PAGE_INCHES, sum(heights))
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights).flat
    for part, group, legend in zip(parts, groups.values(), legends, strict=True):
        _draw_panels(part, group, styles)
        _draw_legend(part, legend, [styles[row.label] for row in group])


def _markdown(tabulation: Tabulation) -> str:
    tables = section_as_markdown(Section("", "", tables=_tables(tabulation)))
    return tables + "\n\n" + "".join(f"- {markdown_text(note)}\n" for note in tabulation.notes)


def _latex(tabulation: Tabulation) -> str:
    """Sets each interval below its value, or the table would be wider than a page."""
    comments = "".join(f"% {one_line(note)}\n" for note in ["Needs booktabs.", *tabulation.notes])
    tables = []
    for table in _tables(tabulation):
        left = [place for place, name in enumerate(table.header) if name in ("Arm", "Problems", "Score")]
        tables.append(latex_table(table, left, intervals="below"))
    return "\n".join([comments, *tables])


def _tables(tabulation: Tabulation) -> list[Table]:
    tables = [_table_of_scores(tabulation)]
    if tabulation.comparisons:
        tables.append(_table_of_comparisons(tabulation))
    return tables


def _table_of_scores(tabulation: Tabulation) -> Table:
    caption = (
        f"{tabulation.split.capitalize()} accuracy before training and at the last epoch, and the gain in points, "
        f"with {tabulation.confidence:.0%} intervals over problems and seeds. Steps and training samples are means "
        f"over seeds. Scorer version {tabulation.scorer_version}."
    )
    # If the problems differ, the table itself says so, wherever it is copied.
    names_problems = len({row.problems for row in tabulation.rows}) > 1
    keys = tabulation.varied_keys
    header = ["Arm", "Problems"] if names_problems else ["Arm"]
    header += [*keys, "Seeds", "Steps", "Samples", "Score", "Start", "End", "Gain"]
    lines = []
    for row in tabulation.rows:
        about = [row.label, f"{row.n:,} {row.dataset}"] if names_problems else [row.label]
        about += [as_typed(row.cell.get(key, "-")) for key in keys]
        about += [str(len(row.seeds)), f"{row.steps:,.0f}", f"{row.samples:,.0f}"]
        lines.append(about + _score_cells(row, "strict"))
        lines.append([""] * len(about) + _score_cells(row, "lenient"))
    return Table(header, lines, caption)


def _score_cells(row: TabulatedArm, score: Score) -> list[str]:
    start = score_cell(row.epochs[0], score)
    if gain := row.gain_in(score):
        return [score, start, score_cell(row.epochs[-1], score), gain_cell(gain)]
    return [score, start, "-", "-"]


def _table_of_comparisons(tabulation: Tabulation) -> Table:
    caption = (
        f"Final scores minus those of '{tabulation.baseline}', in points, paired by seed and by problem, with "
        f"{tabulation.confidence:.0%} intervals over both. p has Holm's correction over the rows."
    )
    lines = []
    for row in tabulation.rows:
        if comparisons := tabulation.comparisons_of(row.label):
            line = [row.label, str(len(comparisons["strict"].seeds))]
            for score in SCORES:
                comparison = comparisons[score]
                line += [points(comparison.difference, comparison.interval), number(comparison.p_holm, ".2g")]
            lines.append(line)
    return Table(["Arm", "Shared seeds", "Strict difference", "p", "Lenient difference", "p"], lines, caption)


def _csv(tabulation: Tabulation) -> str:
    lines = [_csv_line(row, tabulation) for row in tabulation.rows]
    content = io.StringIO()
    writer = csv.DictWriter(content, lines[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return content.getvalue()


def _csv_line(row: TabulatedArm, tabulation: Tabulation) -> dict[str, str]:
    line = {key: csv_text(getattr(row, key)) for key in ("label", "study", "arm", "model", "dataset", "problems")}
    line["n"] = str(row.n)
    line["seeds"] = str(len(row.seeds))
    line["steps"] = f"{row.steps:.10g}"
    line["samples"] = f"{row.samples:.12g}"
    line |= {csv_text(key): csv_value(row.cell.get(key, "")) for key in tabulation.varied_keys}
    for score in SCORES:
        line |= _score_columns(row, score)
        if tabulation.baseline:
            line |= _comparison_columns(tabulation.comparisons_of(row.label).get(score), score)
    return line


def _score_columns(row: TabulatedArm, score: Score) -> dict[str, str]:
    start = row.epochs[0]
    columns = _estimate_columns(f"{score}_start", share_of(start, score), interval_of(start, score))
    gain = row.gain_in(score)
    if gain is None:
        return columns | _estimate_columns(f"{score}_end") | _estimate_columns(f"{score}_gain")
    end = row.epochs[-1]
    columns |= _estimate_columns(f"{score}_end", share_of(end, score), interval_of(end, score))
    return columns | _estimate_columns(f"{score}_gain", gain.difference, gain.interval)


def _comparison_columns(comparison: Comparison | None, score: Score) -> dict[str, str]:
    if comparison is None:
        return _estimate_columns(f"{score}_difference") | {f"{score}_p_holm": ""}
    columns = _estimate_columns(f"{score}_difference", comparison.difference, comparison.interval)
    columns[f"{score}_p_holm"] = "" if comparison.p_holm is None else f"{comparison.p_holm:.6g}"
    return columns


def _estimate_columns(name: str, value: float | None = None, interval: Interval | None = None) -> dict[str, str]:
    """The three columns of a value and its interval. What is missing stays empty."""
    low, high = interval or (None, None)
    figures = {name: value, f"{name}_low": low, f"{name}_high": high}
    return {column: "" if figure is None else f"{figure:z.6f}" for column, figure in figures.items()}


def _draw_panels(part: SubFigure, rows: Sequence[TabulatedArm], styles: Mapping[str, Style]) -> None:
    # The title says what was tested, so that a small study's curve cannot pass for the claim's when it is copied.
    models = ", ".join(dict.fromkeys(row.model for row in rows))
    first = rows[0]
    title = f"Model: {models}. {first.split.capitalize()}: {first.n:,} {first.dataset} problems."
    part.suptitle(_drawable(title), fontsize=8)
    grid = part.subplots(len(SCORES), len(_COST_LABELS), sharex="col", sharey=True)
    for score, panels in zip(SCORES, grid, strict=True):
        for cost, axes in zip(_COST_LABELS, panels, strict=True):
            for row in rows:
                _draw_curve(axes, row, cost, score, styles[row.label])
            axes.set_xlabel(_COST_LABELS[cost])
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10), integer=True, min_n_ticks=1))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(axis="y", alpha=0.3, linewidth=0.5)
    for score, panels in zip(SCORES, grid, strict=True):  # once all are drawn, since they share their limits
        for axes in panels:
            percent_axis(axes, f"{score.capitalize()} {first.split} accuracy")
            axes.label_outer()


def _draw_curve(axes: Axes, row: TabulatedArm, cost: str, score: Score, style: Style) -> None:
    spent = [getattr(point, cost) for point in row.curve]
    axes.plot(spent, [share_of(point, score) for point in row.curve], **style)
    low, high = zip(*(interval_of(point, score) for point in row.curve), strict=True)
    if spent[-1]:
        axes.fill_between(spent, low, high, color=style["color"], alpha=0.08, linewidth=0)
    else:  # a band over one point has no width
        axes.vlines(0, low[0], high[0], color=style["color"], alpha=0.4)


def _legend_for(rows: Sequence[TabulatedArm]) -> _Legend:
    labels = [_drawable(row.label) for row in rows]
    return _Legend(labels, legend_columns(labels, _LEGEND_ROW_CHARACTERS))


def _draw_legend(part: SubFigure, legend: _Legend, styles: Sequence[Style]) -> None:
    handles = [Line2D([], [], **style) for style in styles]
    placeholders = ["-"] * len(handles)  # legend() drops a label that starts with _
    drawn = part.legend(handles, placeholders, loc="outside lower center", ncols=legend.columns, frameon=False)
    for text, label in zip(drawn.get_texts(), legend.labels, strict=True):
        text.set_text(label)


def _drawable(text: str) -> str:
    """Wraps a text. A character that the font lacks is given by its number, since all such would be one empty box."""
    known = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    spelt = "".join(char if ord(char) in known else f"(U+{ord(char):04X})" for char in one_line(text))
    return textwrap.fill(spelt, _LEGEND_ROW_CHARACTERS - LEGEND_SAMPLE_CHARACTERS)
