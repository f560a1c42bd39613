"""Other people's runs and scores. They have a section and a figure to themselves, and are never drawn with ours."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes

from klrepro.evidence.describe import NOT_OURS
from klrepro.evidence.findings import find_accuracy, is_qwen_7b
from klrepro.evidence.ledger import Entry, Ledger, model_name
from klrepro.protocol.rules import Protocol
from klrepro.report.drawing import COLOURS, Style, count_axis, percent_axis
from klrepro.report.parts import Chart, Link, Section, Table
from klrepro.report.sources import short_link
from klrepro.util.numbers import number

OTHERS_RUNS = "Others' runs"

_SMALL_MODELS_RUN = "qwen2.5-0.5b-instruct-ppo"


def others_runs(ledger: Ledger, protocol: Protocol) -> Section:
    found = find_accuracy("accuracy", {entry.id: entry for entry in ledger.entries}, protocol)
    text = f"{NOT_OURS} What they say of 36% to 56%: {found.finding}. {found.reason} klrepro evidence has the rule."
    header = ["Model", "Algorithm", "Scorer", "Start", "End", "Steps", "Read from"]
    rows = [
        [
            *(text or "not stated" for text in (entry.model, entry.algorithm, entry.scorer)),
            *(number(score, ".1%") for score in (entry.start, entry.end)),
            number(entry.steps, ","),
            Link(f"a {entry.read_from} in {entry.source.repository}", entry.source.url),
        ]
        for entry in ledger.entries
    ]
    caption = "The post's claim beside public logs of verl on GSM8K. None of these runs is ours."
    chart = Chart("others-runs", caption, partial(_draw, ledger.entries, protocol))
    return Section(OTHERS_RUNS, text, [chart], [Table(header, rows)])


def published_scores(ledger: Ledger) -> Section:
    rows = [[score.model, score.what, f"{100 * score.score:.3g}%", short_link(score.url)] for score in ledger.scores]
    text = "These GSM8K scores are other people's, under their own prompts and scoring. None was measured here."
    return Section("Published figures", text, tables=[Table(["Model", "What", "Score", "Source"], rows)])


def _draw(entries: Sequence[Entry], protocol: Protocol, axes: Axes) -> None:
    claim, recipe = protocol.accuracy, protocol.recipe
    model, steps = model_name(claim.scope.model), recipe["epochs"] * (recipe["data.train"] // recipe["batch_size"])
    claimed: Style = {"color": "black", "linestyle": ":", "marker": "o", "fillstyle": "none", "markersize": 4}
    axes.plot([0, steps], [claim.start or 0, claim.end], label=f"The post's claim for {model}", zorder=4, **claimed)
    for entry in (entry for entry in entries if entry.curve):
        style: Style = {"linewidth": 0.9}
        if entry.model == model:
            style = {"color": COLOURS[1], "marker": "D", "markersize": 4, "linestyle": "-" * (len(entry.curve) > 1)}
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
