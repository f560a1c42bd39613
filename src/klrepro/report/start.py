"""The results of a study that only evaluates its starting model."""

from dataclasses import asdict
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from klrepro.analysis.study import Study
from klrepro.analysis.verdicts import why_out_of_scope
from klrepro.evidence.ledger import Ledger, model_name
from klrepro.record.scores import SCORES
from klrepro.report.accuracy_charts import SCORE_MARKS, subject
from klrepro.report.drawing import GREY, named_rows, say_empty
from klrepro.report.method import describe_decoding
from klrepro.report.parts import Chart, Section, Table
from klrepro.report.sources import short_link
from klrepro.util.numbers import percent, points


def start_scores(study: Study) -> list[dict[str, Any]]:
    """With the prompt of training, and then with the baseline's worked examples."""
    shots = study.first.config["recipe"]["data"]["shots"]
    own = [{"shots": shots} | asdict(arm.epochs[0]) for arm in list(study.arms.values())[:1]]
    return own + [asdict(baseline) for baseline in filter(None, [study.baseline])]


def start_table(study: Study) -> Table:
    rows = [
        [
            str(row["shots"]),
            *(percent(row[score], row[f"{score}_interval"]) for score in SCORES),
            points(row["lenient"] - row["strict"]),
        ]
        for row in start_scores(study)
    ]
    return Table(["Worked examples", "Strict", "Lenient", "Lost to the format"], rows)


def start_section(study: Study, ledger: Ledger) -> Section:
    text = (
        f"{describe_decoding(study)} answers to {study.first.problems['test']:,} test problems, before any training. "
        "Strict is verl's rule: the number must follow '#### '. Lenient takes the final answer in any form. Their "
        f"difference is in points, and brackets are {study.protocol.confidence:.0%} intervals over problems."
    )
    for own in start_scores(study)[:1]:
        text += (
            f" Of the first row's answers, {own['format_rate']:.0%} are in format and {own['truncated']:.0%} cut off."
        )
    published = (score for score in ledger.scores if score.model == model_name(study.first.model.name))
    rows = [[score.what, f"{100 * score.score:.3g}%", short_link(score.url)] for score in published]
    beside = Table(["What", "Score", "Source"], rows, "Published for this model, under other prompts and scoring.")
    chart = Chart("start", "Test accuracy before training, with intervals.", partial(_draw, study))
    return Section("The start", text, [chart], [start_table(study), beside])


def _draw(study: Study, axes: Axes) -> None:
    if not (rows := start_scores(study)):
        return say_empty(axes, "The evaluation has not ended.")
    for score, (shift, colour, marker) in SCORE_MARKS.items():
        for place, row in enumerate(rows):
            axes.plot(row[f"{score}_interval"], [place + shift] * 2, color=colour)
            axes.plot(row[score], place + shift, marker, color=colour, markersize=4, label=score, clip_on=False)
    claim = study.protocol.accuracy
    if claim.start and not why_out_of_scope(study, study.protocol.scope_of("accuracy", study.first.study)):
        band = (claim.start - claim.tolerance, claim.start + claim.tolerance)
        axes.axvspan(*band, color=GREY, alpha=0.2, linewidth=0, label="what the claim needs")
    named_rows(axes, [f"{row['shots']}-shot" for row in rows], "Test accuracy")
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_title(subject(study), fontsize=7)
