"""Charts of arms, grids and others' runs, and every chart by the name under which the templates ask for it."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from klrepro.record.scores import SCORES
from klrepro.results.analysis.kl import last_epoch_kl
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import Candidate, Choice
from klrepro.results.claims.evidence import is_qwen_7b
from klrepro.results.claims.protocol import Protocol
from klrepro.results.claims.published_runs import Entry, load_published_runs
from klrepro.results.report import accuracy_charts, training_charts
from klrepro.results.report.accuracy_charts import arm_styles
from klrepro.results.report.drawing import COLOURS, Style, count_axis, named_rows, percent_axis, say_empty, styles_for
from klrepro.results.report.parts import Chart
from klrepro.results.report.phrases import as_typed
from klrepro.results.report.results import Results
from klrepro.results.report.tables import training
from klrepro.results.report.tables.training import Measure
from klrepro.util.terminal import printable
from klrepro.verl.logs.facts import model_name

_MEASURES = (
    training.SATURATED,
    training.OWN_KL,
    training.KL_VARIANCE,
    training.IDLE,
    training.SPEED,
    training.MEMORY,
    training.UTILISATION,
)
_REWARD_PART = "reward-part-"
_LOSS_METRIC = "loss-metric-"
_LABEL_CHARACTERS = 14
_SMALL_MODELS_RUN = "qwen2.5-0.5b-instruct-ppo"


def make_chart(name: str, results: Results, caption: str) -> Chart:
    if name.startswith(_REWARD_PART):  # these are numbered, since a part's name may be no file's
        number = int(name.removeprefix(_REWARD_PART))
        part = training_charts.reward_parts(results.study)[number - 1]
        return Chart(name, caption, partial(training_charts.draw_reward_part, results.study, part))
    if name.startswith(_LOSS_METRIC):
        number = int(name.removeprefix(_LOSS_METRIC))
        metric = training_charts.loss_metrics(results.study)[number - 1]
        return Chart(name, caption, partial(training_charts.draw_loss_metric, results.study, metric))
    if name == "kl-against-target":
        draw = partial(training_charts.draw_kl_against_target, results.study, results.settling)
        return Chart(name, caption, draw, is_wide=True)
    return Chart(name, caption, _charts_by_name(results)[name])


def _charts_by_name(results: Results) -> dict[str, Callable[[Axes], None]]:
    study = results.study
    charts: dict[str, Callable[[Axes], None]] = {
        "start": partial(accuracy_charts.draw_start, study),
        "accuracy-by-samples": partial(accuracy_charts.draw_by_cost, study, "samples"),
        "accuracy-by-device-hours": partial(accuracy_charts.draw_by_cost, study, "device_hours"),
        "accuracy-final": partial(accuracy_charts.draw_final, study),
        "gains": partial(accuracy_charts.draw_gains, study),
        "pass-at-k": partial(accuracy_charts.draw_pass_at, study),
        "kl": partial(training_charts.draw_kl, study),
        "kl-coefficient": partial(training_charts.draw_coefficient, study),
        "reward": partial(training_charts.draw_reward, study),
        "length": partial(training_charts.draw_length, study),
        "entropy": partial(training_charts.draw_entropy, study),
        "time-by-stage": partial(training_charts.draw_time_by_stage, study),
        "kl-against-accuracy": partial(_draw_kl_against_accuracy, study),
        "sweep-collapse": partial(_draw_collapse_rates, study),
        "others-runs": partial(_draw_others_runs, study.protocol),
    }
    for score in SCORES:
        charts[f"accuracy-{score}"] = partial(accuracy_charts.draw_by_epoch, study, results.summary.reference, score)
        charts[f"dev-{score}"] = partial(accuracy_charts.draw_dev, study, score)
    choice = results.summary.choice
    charts["grid"] = partial(_draw_grid_as_curves, choice)
    for arm in _arms_of_the_grid(choice):
        charts[f"grid-{arm}"] = partial(_draw_grid_as_heat_map, choice, arm)
    for measure in _MEASURES:
        charts[f"sweep-{measure.field.replace('_', '-')}"] = partial(_draw_measure, study, measure)
    return charts


def _draw_measure(study: Study, measure: Measure, axes: Axes) -> None:
    """Draws a bar for each arm's mean, and a mark for each of its seeds."""
    styles = arm_styles(study)
    for row, (arm, runs) in enumerate(study.ended.items()):
        if values := measure.values(runs):
            axes.barh(row, fmean(values), 0.6, color=styles[arm]["color"], alpha=0.3)
            spread = [row + 0.4 * ((place + 0.5) / len(values) - 0.5) for place in range(len(values))]
            axes.plot(values, spread, styles[arm]["marker"], color=styles[arm]["color"], clip_on=False)
    named_rows(axes, list(study.ended) or [""], measure.label)
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0) if measure.style.endswith("%") else "{x:g}")


def _draw_collapse_rates(study: Study, axes: Axes) -> None:
    if not study.collapse:
        say_empty(axes, "No pair of arms has ended.")
        return
    styles = styles_for(["with KL", "without KL"])
    for place, risk in enumerate(study.collapse):
        for label, rate, shift in (("with KL", risk.with_kl, -0.1), ("without KL", risk.without_kl, 0.1)):
            axes.plot([place + shift] * 2, rate.interval, color=styles[label]["color"])
            look: Style = styles[label] | {"linestyle": "", "markersize": 4, "fillstyle": "full", "clip_on": False}
            axes.plot(place + shift, rate.collapsed / rate.runs, label=label, **look)
    axes.set_xticks(range(len(study.collapse)), [f"{risk.lr:g}" for risk in study.collapse])
    axes.set(xlabel="The actor's learning rate", xlim=(-0.5, len(study.collapse) - 0.5), ylim=(0, 1.02))
    percent_axis(axes, "Runs that collapsed")


def _draw_kl_against_accuracy(study: Study, axes: Axes) -> None:
    if not study.ended:
        say_empty(axes, "No run has ended.")
        return
    styles = arm_styles(study)
    for arm, runs in study.ended.items():
        kls = []
        accuracies = []
        for run in runs:
            kl = last_epoch_kl(run)
            if kl is not None:
                kls.append(kl)
                accuracies.append(run.test[-1].share("strict"))
        look: Style = styles[arm] | {"linestyle": "", "clip_on": False}
        axes.plot(kls, accuracies, label=arm, **look)
    axes.set_xlabel("KL to the reference in the last epoch, by k3")
    axes.set_xlim(left=0)
    percent_axis(axes, "Strict test accuracy")


def _draw_grid_as_curves(choice: Choice, axes: Axes) -> None:
    """Draws a grid over one setting, with a line for each arm."""
    (key,) = choice.keys
    values = _values_of(choice, key)

    def place_of(candidate: Candidate) -> int:
        return values.index(candidate.cell.get(key))

    for arm, style in styles_for(_arms_of_the_grid(choice)).items():
        candidates = sorted(_cells_of(choice, arm), key=place_of)
        places = [place_of(candidate) for candidate in candidates]
        low, high = zip(*(candidate.strict_interval for candidate in candidates), strict=True)
        axes.vlines(places, low, high, color=style["color"], alpha=0.3)
        axes.plot(places, [candidate.strict for candidate in candidates], label=arm, clip_on=False, **style)
    axes.set_xticks(range(len(values)), _tick_labels(values))
    axes.set(xlabel=printable(key), xlim=(-0.5, len(values) - 0.5))
    percent_axis(axes, "Strict dev accuracy")


def _draw_grid_as_heat_map(choice: Choice, arm: str, axes: Axes) -> None:
    """Draws one arm of a grid over two settings. All arms share one scale of colours."""
    across, down = choice.keys
    columns = _values_of(choice, across)
    rows = _values_of(choice, down)
    scores = [[math.nan] * len(columns) for _ in rows]
    for candidate in _cells_of(choice, arm):
        column = columns.index(candidate.cell.get(across))
        row = rows.index(candidate.cell.get(down))
        scores[row][column] = candidate.strict
        weight = "bold" if candidate.arm == choice.best[0] else "normal"
        axes.text(column, row, f"{candidate.strict:.1%}", ha="center", va="center", fontsize=7, fontweight=weight)
    low = min(candidate.strict for candidate in choice.candidates)
    high = max(candidate.strict for candidate in choice.candidates)
    # Only the paler half of the scale is used, so that the text stays legible.
    axes.imshow(scores, cmap="Blues", vmin=low, vmax=low + 2 * (high - low) + 1e-9, aspect="auto")
    axes.set_xticks(range(len(columns)), _tick_labels(columns))
    axes.set_yticks(range(len(rows)), _tick_labels(rows))
    axes.set(xlabel=printable(across), ylabel=printable(down))
    axes.set_title(f"Strict dev accuracy of {printable(arm)}", fontsize=7)
    axes.grid(False)


def _arms_of_the_grid(choice: Choice) -> list[str]:
    return list(dict.fromkeys(candidate.cell_of for candidate in choice.candidates if candidate.cell_of))


def _cells_of(choice: Choice, arm: str) -> list[Candidate]:
    return [candidate for candidate in choice.candidates if candidate.cell_of == arm]


def _values_of(choice: Choice, key: str) -> list[object]:
    """The values that the grid gives a setting. Numbers are sorted, and anything else keeps its order."""
    values: list = []
    for candidate in choice.candidates:
        if candidate.cell_of and candidate.cell.get(key) not in values:  # a value may be a list, which no set holds
            values.append(candidate.cell.get(key))
    return sorted(values) if all(isinstance(value, int | float) for value in values) else values


def _tick_labels(values: list[object]) -> list[str]:
    return [printable(as_typed(value))[:_LABEL_CHARACTERS] for value in values]


def _draw_others_runs(protocol: Protocol, axes: Axes) -> None:
    claim = protocol.accuracy
    model = model_name(claim.scope.model)
    recipe = protocol.recipe
    steps = recipe["epochs"] * (recipe["data.train"] // recipe["batch_size"])
    claimed: Style = {"color": "black", "linestyle": ":", "marker": "o", "fillstyle": "none", "markersize": 4}
    axes.plot([0, steps], [claim.start or 0, claim.end], label=f"The post's claim for {model}", zorder=4, **claimed)
    for entry in load_published_runs().entries:
        look = _look_of_a_published_run(entry, model)
        if entry.curve and look:
            axes.plot(list(entry.curve), list(entry.curve.values()), clip_on=False, **look)
    axes.set_title("Other people's runs on GSM8K, not ours", fontsize=7)
    count_axis(axes, "Training step")
    percent_axis(axes, "Strict test accuracy")


def _look_of_a_published_run(entry: Entry, claimed_model: str) -> Style | None:
    """Returns None for a run that the chart leaves out."""
    if entry.model == claimed_model:
        label = f"{claimed_model}, the model of the claim"
        return {"label": label, "color": COLOURS[1], "marker": "D", "markersize": 4, "linestyle": "-"}
    if is_qwen_7b(entry):
        return {"label": "Qwen2-7B-Instruct and Qwen2.5-7B-Instruct", "color": COLOURS[0], "linewidth": 0.9}
    if entry.id == _SMALL_MODELS_RUN:
        label = f"{entry.model}, ending at {entry.end:.1%}"
        return {"label": label, "color": COLOURS[2], "linewidth": 0.9, "linestyle": "--"}
    return None
