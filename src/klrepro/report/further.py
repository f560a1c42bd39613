"""The sections on sampled answers and on the second test set."""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes

from klrepro.analysis.study import Study
from klrepro.protocol.intervals import accuracy_interval
from klrepro.record.scores import SCORES
from klrepro.report.accuracy_charts import arm_styles
from klrepro.report.drawing import GREY, count_axis, percent_axis
from klrepro.report.parts import Chart, Section, Table
from klrepro.util.numbers import percent, points

_BEFORE = "before training"
_PREFIXES = {"strict": "", "lenient": "lenient_"}

Rows = Sequence[Mapping[str, Any]]


def further_sections(study: Study) -> list[Section]:
    return [build(study) for build, rows in ((_sampled, study.sampled), (_transfer, study.transfer)) if rows]


def _by_arm(rows: Rows) -> dict[str, Rows]:
    return {arm or _BEFORE: [row for row in rows if row["arm"] == arm] for arm in dict.fromkeys(r["arm"] for r in rows)}


def _passes(rows: Rows, score: str, k: int) -> float:
    return fmean(row[f"{_PREFIXES[score]}pass_at"][str(k)] if k > 1 else row[score] for row in rows)


def _sampled(study: Study) -> Section:
    most, first = min(row["samples"] for row in study.sampled), study.sampled[0]
    text = (
        f"{most} answers to each of {first['n']:,} test problems at temperature {first['temperature']:g}, as means "
        f"over seeds. pass@k is the chance that one of k answers is right. If lenient pass@1 rises and pass@{most} "
        "does not, training sharpened answers that the model already had."
    )
    tables = [
        Table(
            ["Model", "pass@1", f"pass@{most}", "Majority vote"],
            [
                [
                    name,
                    *(percent(_passes(rows, score, k)) for k in (1, most)),
                    percent(fmean(row.get(f"{prefix}majority_vote", row[score]) for row in rows)),
                ]
                for name, rows in _by_arm(study.sampled).items()
            ],
            f"By the {score} score.",
        )
        for score, prefix in _PREFIXES.items()
    ]
    chart = Chart("pass-at-k", "Lenient pass@k, before and after training.", partial(_draw_passes, study, most))
    return Section("New answers, or sharper ones?", text, [chart], tables)


def _draw_passes(study: Study, most: int, axes: Axes) -> None:
    styles, counts = arm_styles(study) | {_BEFORE: {"color": GREY, "marker": "o"}}, range(1, most + 1)
    for name, rows in _by_arm(study.sampled).items():
        axes.plot(counts, [_passes(rows, "lenient", k) for k in counts], label=name, **styles[name])
    count_axis(axes, "k")
    percent_axis(axes, "Lenient pass@k")


def _transfer(study: Study) -> Section:
    problems = study.transfer[0]["n"]

    def cell(rows: Rows, score: str) -> str:
        shares = [row[score] for row in rows]
        changes = [row["change"][score]["difference"] for row in rows if row["change"]]
        moved = f", {points(fmean(changes))} points" if changes else ""
        return percent(fmean(shares), accuracy_interval(shares, problems, study.protocol.confidence)) + moved

    text = (
        f"Greedy answers to {problems:,} problems of SVAMP (Patel et al., 2021), with the prompt of training. No run "
        "trained on them. A gain that is missing here may be particular to GSM8K."
    )
    rows = [[name, *(cell(rows, score) for score in SCORES)] for name, rows in _by_arm(study.transfer).items()]
    return Section("Does it transfer?", text, tables=[Table(["Model", "Strict", "Lenient"], rows)])
