"""The report's figures, as PNG."""

import io
import itertools
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from klrepro.analysis.results import ArmResult, RunResult

# Okabe and Ito's colours, each with its own line and marker, so that arms stay apart in any vision or in grey.
_STYLES = (
    {"color": "#0072B2", "linestyle": "-", "marker": "o"},
    {"color": "#D55E00", "linestyle": "--", "marker": "s"},
    {"color": "#009E73", "linestyle": "-.", "marker": "^"},
    {"color": "#CC79A7", "linestyle": ":", "marker": "D"},
)


def accuracy_figure(runs: list[RunResult], arms: list[ArmResult]) -> bytes:
    figure, styles = Figure(figsize=(8, 3.5), layout="constrained"), _styles(runs)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, score in zip(panels, ("strict", "lenient"), strict=True):
        for run in runs:
            values = [getattr(epoch, score) for epoch in run.epochs]
            axes.plot([epoch.epoch for epoch in run.epochs], values, color=styles[run.manifest.arm]["color"], lw=0.4)
        for arm in arms:
            epochs, style = [epoch.epoch for epoch in arm.epochs], styles[arm.arm]
            low, high = zip(*(getattr(epoch, f"{score}_interval") for epoch in arm.epochs), strict=True)
            axes.fill_between(epochs, low, high, color=style["color"], alpha=0.1, lw=0)
            axes.plot(epochs, [getattr(epoch, score) for epoch in arm.epochs], markersize=4, clip_on=False, **style)
        axes.set(title=f"{score.capitalize()} score", xlabel="Epoch")
        _tidy(axes)
    panels[0].set(ylabel="Test accuracy", ylim=(0, None))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(figure, styles)


def kl_figure(runs: list[RunResult]) -> bytes:
    figure, styles = Figure(figsize=(8, 3), layout="constrained"), _styles(runs)
    axes = figure.subplots()
    for run in runs:
        kl = [float(line["actor/reward_kl_penalty"]) for line in run.metrics]
        axes.plot([line["step"] for line in run.metrics], kl, markersize=3, **styles[run.manifest.arm])
    axes.set(xlabel="Step", ylabel="KL per token")
    _tidy(axes)
    return _finish(figure, styles)


def _styles(runs: list[RunResult]) -> dict[str, dict[str, Any]]:
    return dict(zip(dict.fromkeys(run.manifest.arm for run in runs), itertools.cycle(_STYLES)))


def _tidy(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)


def _finish(figure: Figure, styles: dict[str, dict[str, Any]]) -> bytes:
    handles = [Line2D([], [], markersize=4, **style) for style in styles.values()]
    legend = figure.legend(handles, list(styles), loc="outside lower center", ncols=len(styles), frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=150, metadata={"Software": None})
    return content.getvalue()
