"""Dev scores over a grid: a curve for one key, and a heat map for two."""

from matplotlib.axes import Axes

from klrepro.analysis.choice import Candidate, Choice
from klrepro.report.drawing import percent_axis, styles_for
from klrepro.report.repeat import as_typed
from klrepro.util.terminal import printable

_LABEL_CHARACTERS = 14


def arms_of(choice: Choice) -> list[str]:
    return list(dict.fromkeys(each.cell_of for each in choice.candidates if each.cell_of))


def draw_curve(choice: Choice, axes: Axes) -> None:
    (key,) = choice.keys
    values = _values(choice, key)
    for arm, style in styles_for(arms_of(choice)).items():
        cells = sorted(_cells(choice, arm), key=lambda each: values.index(each.cell.get(key)))
        places = [values.index(each.cell.get(key)) for each in cells]
        axes.vlines(
            places, *zip(*(each.strict_interval for each in cells), strict=True), color=style["color"], alpha=0.3
        )
        axes.plot(places, [each.strict for each in cells], label=arm, clip_on=False, **style)
    axes.set_xticks(range(len(values)), _labels(values))
    axes.set(xlabel=printable(key), xlim=(-0.5, len(values) - 0.5))
    percent_axis(axes, "Strict dev accuracy")


def draw_heat_map(choice: Choice, arm: str, axes: Axes) -> None:
    """All arms share one scale of colours."""
    across, down = choice.keys
    columns, rows = _values(choice, across), _values(choice, down)
    scores, everyones = [[float("nan")] * len(columns) for _ in rows], [each.strict for each in choice.candidates]
    for each in _cells(choice, arm):
        column, row = columns.index(each.cell.get(across)), rows.index(each.cell.get(down))
        scores[row][column] = each.strict
        weight = "bold" if each.arm == choice.best[0] else "normal"
        axes.text(column, row, f"{each.strict:.1%}", ha="center", va="center", fontsize=7, fontweight=weight)
    low, high = min(everyones), max(everyones)
    axes.imshow(scores, cmap="Blues", vmin=low, vmax=low + 2 * (high - low) + 1e-9, aspect="auto")  # pale, for the text
    axes.set_xticks(range(len(columns)), _labels(columns))
    axes.set_yticks(range(len(rows)), _labels(rows))
    axes.set(xlabel=printable(across), ylabel=printable(down))
    axes.set_title(f"Strict dev accuracy of {printable(arm)}", fontsize=7)
    axes.grid(False)


def _cells(choice: Choice, arm: str) -> list[Candidate]:
    return [each for each in choice.candidates if each.cell_of == arm]


def _values(choice: Choice, key: str) -> list[object]:
    found: list = []
    for each in choice.candidates:
        if each.cell_of and each.cell.get(key) not in found:
            found.append(each.cell.get(key))
    return sorted(found) if all(isinstance(value, int | float) for value in found) else found


def _labels(values: list[object]) -> list[str]:
    return [printable(as_typed(value))[:_LABEL_CHARACTERS] for value in values]
