"""A log's accuracy and KL, drawn."""

from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from klrepro.audit.facts import reference_kl_name
from klrepro.audit.log import Log
from klrepro.protocol.rules import Protocol
from klrepro.record.history import PPO_KL
from klrepro.report.drawing import GREY, count_axis, log_axis, render_chart, say_empty, styles_for
from klrepro.report.parts import Chart
from klrepro.util.outputs import write_outputs

_MAX_LABEL = 45


def write_plots(log: Log, protocol: Protocol, folder: Path) -> None:
    charts = Chart("accuracy", "", partial(_accuracy, log)), Chart("kl", "", partial(_kl, log, protocol))
    files = {f"{chart.name}.{format}": content for chart in charts for format, content in render_chart(chart).items()}
    write_outputs(folder, files)


def _accuracy(log: Log, axes: Axes) -> None:
    if not log.scores:
        return say_empty(axes, "The log has no validation score.")
    for source, style in styles_for(source for _, source in log.scores).items():
        curve = {step: score for (step, name), score in log.scores.items() if name == source}
        axes.plot(
            list(curve), list(curve.values()), label=source[-_MAX_LABEL:], markevery=1 + len(curve) // 12, **style
        )
    count_axis(axes, "Step")
    axes.set_ylabel("Validation score")


def _kl(log: Log, protocol: Protocol, axes: Axes) -> None:
    names = [name for name in (reference_kl_name(log), PPO_KL) if name and log.series(name)]
    if not names:
        return say_empty(axes, "The log has no KL.")
    for name, style in styles_for(names).items():
        curve = log.series(name)
        axes.plot(list(curve), list(map(abs, curve.values())), label=name, linewidth=0.8, color=style["color"])
    for limit in protocol.kl_thresholds:
        axes.axhline(limit, color=GREY, linewidth=0.7, linestyle=(0, (1, 2)), label="the post's thresholds")
    log_axis(axes, linear_below=0.001)
    count_axis(axes, "Step")
    axes.set(ylabel="Size of KL per token", ylim=(0, None))
