"""`klrepro audit`: reads the files that it is given, audits them, and plots them.

Matplotlib is slow to import and `--json` draws nothing, so only the functions that draw import it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from klrepro.results.claims.protocol import Protocol
from klrepro.tools.audit.arms import ArmsAudit, NamedLog, compare_arms_of_logs
from klrepro.tools.audit.findings import FileAudit, audit_runs, describe_unread, is_about_the_post
from klrepro.util.errors import InputError
from klrepro.util.files import write_outputs
from klrepro.util.terminal import say
from klrepro.verl.logs.log import Log, read_logs
from klrepro.verl.metrics import PPO_KL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABEL_CHARACTERS = 45
_MAX_MARKERS = 12


def audit_file(
    path: Path, baseline: Path | None, plots: Path | None, protocol: Protocol, show_test: bool = False
) -> FileAudit:
    """Audits each run of a log. The last run's plots go into `plots`, and an earlier one's into a folder there."""
    logs = _read(path, show_test)
    baseline_log = _read(baseline, show_test)[-1] if baseline else None
    audit = audit_runs(logs, baseline_log, protocol)
    if plots:
        for place, log in enumerate(logs[:-1], 1):
            _write_plots(log, protocol, plots / f"run-{place}")
        _write_plots(logs[-1], protocol, plots)
    return audit


def audit_arms(
    a: Sequence[Path], b: Sequence[Path], protocol: Protocol, show_test: bool = False, step: int | None = None
) -> ArmsAudit:
    """Compares two arms, each given as logs or as folders of logs."""
    return compare_arms_of_logs(_read_arm(a, show_test), _read_arm(b, show_test), protocol, step)


def _read_arm(paths: Sequence[Path], show_test: bool) -> list[NamedLog]:
    runs = []
    for path in paths:
        for file in _log_files(path):
            logs = _read(file, show_test)
            for place, log in enumerate(logs, 1):
                name = f"{file}, run {place}" if len(logs) > 1 else str(file)
                runs.append(NamedLog(name, log))
    return runs


def _log_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.glob("[!.]*") if file.is_file())
    if not files:
        raise InputError(f"The folder {path} holds no log.")
    return files


def _read(path: Path, show_test: bool) -> list[Log]:
    """Reads a file's runs, and warns of what is left out of them."""
    logs = read_logs(path, show_test)
    if logs[-1].unread:
        say(describe_unread(path, logs[-1].unread))
    if any(log.has_repeated_prompts for log in logs):
        say(f"note: {path}: some validation prompts are repeated. verl scores those apart, and they are left out.")
    return logs


def _write_plots(log: Log, protocol: Protocol, folder: Path) -> None:
    from klrepro.results.report.drawing import render_chart
    from klrepro.results.report.parts import Chart

    thresholds = protocol.kl_thresholds if is_about_the_post(log, protocol) else []
    # A chart without values is written too, and says so. Otherwise that of an earlier log could pass for this one's.
    charts = [
        Chart("accuracy", "", partial(_draw_accuracy, log)),
        Chart("reward", "", partial(_draw_metric, log, log.reward_name, "Mean reward")),
        Chart("length", "", partial(_draw_metric, log, log.length_name, "Mean length in tokens")),
        Chart("entropy", "", partial(_draw_metric, log, log.entropy_name, "Entropy")),
        Chart("kl", "", partial(_draw_kl, log, thresholds)),
    ]
    files = {}
    for chart in charts:
        for suffix, content in render_chart(chart).items():
            files[f"{chart.name}.{suffix}"] = content
    write_outputs(folder, files)


def _draw_accuracy(log: Log, axes: "Axes") -> None:
    from klrepro.results.report.drawing import count_axis, say_empty, styles_for

    if not log.scores:
        say_empty(axes, "The log has no validation score.")
        return
    for source, style in styles_for(source for _, source in log.scores).items():
        curve = log.curve(source)
        label = source[-_MAX_LABEL_CHARACTERS:]
        axes.plot(list(curve), list(curve.values()), label=label, markevery=1 + len(curve) // _MAX_MARKERS, **style)
    count_axis(axes, "Step")
    axes.set_ylabel("Validation score")


def _draw_metric(log: Log, name: str | None, title: str, axes: "Axes") -> None:
    from klrepro.results.report.drawing import COLOURS, count_axis, say_empty

    if name is None:
        say_empty(axes, f"The log has no {title.lower()}.")
        return
    _draw_series(axes, log.series(name), name, COLOURS[0])
    count_axis(axes, "Step")
    axes.set_ylabel(title)


def _draw_series(axes: "Axes", series: Mapping[int, float], label: str, colour: str) -> None:
    marker = "o" if len(series) <= _MAX_MARKERS else None  # a line alone would not show a single step
    axes.plot(list(series), list(series.values()), label=label, linewidth=0.8, color=colour, marker=marker)


def _draw_kl(log: Log, thresholds: Sequence[float], axes: "Axes") -> None:
    from klrepro.results.report.drawing import GREY, count_axis, log_axis, say_empty, styles_for

    names = [name for name in (log.reference_kl_name, PPO_KL) if name and log.series(name)]
    if not names:
        say_empty(axes, "The log has no KL.")
        return
    for name, style in styles_for(names).items():
        sizes = {step: abs(value) for step, value in log.series(name).items()}
        _draw_series(axes, sizes, name, style["color"])
    for limit in thresholds:
        axes.axhline(limit, color=GREY, linewidth=0.7, linestyle=(0, (1, 2)), label="the post's thresholds")
    log_axis(axes, linear_below=0.001)
    count_axis(axes, "Step")
    axes.set(ylabel="Size of KL per token", ylim=(0, None))
