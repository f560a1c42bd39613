"""The chart of other people's runs. They are never drawn with ours."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from klrepro.evidence.findings import is_qwen_7b
from klrepro.evidence.ledger import Entry, model_name
from klrepro.protocol.rules import Protocol
from klrepro.report.drawing import COLOURS, Style, count_axis, percent_axis

_SMALL_MODELS_RUN = "qwen2.5-0.5b-instruct-ppo"


def draw_others_runs(entries: Sequence[Entry], protocol: Protocol, axes: Axes) -> None:
    claim, recipe = protocol.accuracy, protocol.recipe
    model, steps = model_name(claim.scope.model), recipe["epochs"] * (recipe["data.train"] // recipe["batch_size"])
    claimed: Style = {"color": "black", "linestyle": ":", "marker": "o", "fillstyle": "none", "markersize": 4}
    axes.plot([0, steps], [claim.start or 0, claim.end], label=f"The post's claim for {model}", zorder=4, **claimed)
    for entry in (entry for entry in entries if entry.curve):
        style: Style = {"linewidth": 0.9}
        if entry.model == model:
            style = {"color": COLOURS[1], "marker": "D", "markersize": 4, "linestyle": "-"}
            label = f"{model}, the model of the claim"
        elif is_qwen_7b(entry):
            style, label = style | {"color": COLOURS[0]}, "Qwen2-7B-Instruct and Qwen2.5-7B-Instruct"
        elif entry.id == _SMALL_MODELS_RUN:
            style, label = style | {"color": COLOURS[2], "linestyle": "--"}, f"{entry.model}, ending at {entry.end:.1%}"
        else:
            continue
        axes.plot(list(entry.curve), list(entry.curve.values()), label=label, clip_on=False, **style)
    axes.set_title("Other people's runs on GSM8K, not ours", fontsize=7)
    count_axis(axes, "Training step")
    percent_axis(axes, "Strict test accuracy")
