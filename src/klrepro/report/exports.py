"""The main table, for a paper and for a spreadsheet."""

import csv
import io

from klrepro.analysis.study import Study
from klrepro.record.scores import SCORES
from klrepro.report.escaping import csv_text, latex_text, one_line
from klrepro.report.result_sections import main_table
from klrepro.report.start import start_scores, start_table


def main_table_as_latex(study: Study) -> str:
    table, first = main_table(study) if study.trains else start_table(study), study.first
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in [table.header, *table.rows])
    about = f"{first.model.name} on {first.dataset.name}; {study.protocol.confidence:.0%} intervals. Needs booktabs."
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    lines = [f"% {one_line(about)}", begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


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
