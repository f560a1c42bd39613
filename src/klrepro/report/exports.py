"""The main table, for a paper and for a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence

from klrepro.analysis.study import Study
from klrepro.record.scores import SCORES
from klrepro.report.escaping import csv_text, latex_text, one_line
from klrepro.report.names import arm_labels
from klrepro.report.start import start_scores, start_table
from klrepro.util.numbers import percent, points


def main_table_as_latex(study: Study) -> str:
    first, lines = study.first, _gain_lines(study) if study.trains else _start_lines(study)
    about = f"{first.model.name} on {first.dataset.name}; {study.protocol.confidence:.0%} intervals. Needs booktabs."
    frame = [f"% {one_line(about)}", r"\begin{tabular}{lrrr}", r"\toprule", *lines, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(frame) + "\n"


def _gain_lines(study: Study) -> list[str]:
    """Each arm's name has a row to itself, so that the table fits the width of a page."""
    lines, labels = [_latex_row(["Test accuracy", "Before", "After", "Gain in points"])], arm_labels(study)
    for arm in study.arms.values():
        name = latex_text(f"{labels[arm.arm]} ({len(arm.seeds)} seed{'s' * (len(arm.seeds) > 1)})")
        lines += [r"\midrule", rf"\multicolumn{{4}}{{l}}{{{name}}} \\"]
        for score in SCORES:
            ends, gain = (arm.epochs[0], arm.epochs[-1]), getattr(arm.gain, score)
            cells = [percent(getattr(end, score), getattr(end, f"{score}_interval")) for end in ends]
            lines.append(r"\quad " + _latex_row([score.capitalize(), *cells, points(gain.difference, gain.interval)]))
    return lines


def _start_lines(study: Study) -> list[str]:
    table = start_table(study)
    return [_latex_row(table.header), r"\midrule", *map(_latex_row, table.rows)]


def _latex_row(cells: Sequence[str]) -> str:
    return re.sub(r"-(?=\d)", "$-$", " & ".join(map(latex_text, cells))) + r" \\"


def main_table_as_csv(study: Study) -> str:
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    if not study.trains:
        writer.writerow(["shots", *(score + end for score in SCORES for end in ("", "_low", "_high"))])
        for row in start_scores(study):
            shares = [value for score in SCORES for value in (row[score], *row[f"{score}_interval"])]
            writer.writerow([row["shots"], *(f"{value:z.6f}" for value in shares)])
        return content.getvalue()
    names = [f"{score}_{when}" for score in SCORES for when in ("before", "after", "gain")]
    writer.writerow(["arm", "seeds", *(name + end for name in names for end in ("", "_low", "_high")), "format_part"])
    for arm in study.arms.values():
        values = []
        for score in SCORES:
            for epoch in (arm.epochs[0], arm.epochs[-1]):
                values += [getattr(epoch, score), *getattr(epoch, f"{score}_interval")]
            values += [getattr(arm.gain, score).difference, *getattr(arm.gain, score).interval]
        writer.writerow(
            [csv_text(arm.arm), len(arm.seeds), *(f"{value:z.6f}" for value in [*values, arm.gain.format_part])]
        )
    return content.getvalue()
