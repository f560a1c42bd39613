"""The rows as Markdown and LaTeX, for reading, and as CSV, for computing."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from klrepro.record.scores import SCORES
from klrepro.report.escaping import csv_text, csv_value, markdown_text, one_line
from klrepro.report.latex import latex_table
from klrepro.report.parts import Section, Table
from klrepro.report.render import section_as_markdown
from klrepro.report.repeat import as_typed
from klrepro.util.numbers import number, percent, points

Found = dict[str, Any]


def as_markdown(found: Found) -> str:
    tables = section_as_markdown(Section("", "", tables=_tables(found)))
    return tables + "\n\n" + "".join(f"- {markdown_text(note)}\n" for note in found["notes"])


def as_latex(found: Found) -> str:
    """Each interval stands below its value, or the table would be wider than a page."""
    comments = "".join(f"% {one_line(note)}\n" for note in ["Needs booktabs.", *found["notes"]])
    tables = []
    for table in _tables(found):
        left = [place for place, name in enumerate(table.header) if name in ("Arm", "Problems", "Score")]
        tables.append(latex_table(table, left, intervals="below"))
    return "\n".join([comments, *tables])


def as_csv(found: Found) -> str:
    lines = [_csv_line(row, found) for row in found["rows"]]
    writer = csv.DictWriter(content := io.StringIO(), lines[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return content.getvalue()


def _tables(found: Found) -> list[Table]:
    level = f"{found['confidence']:.0%} intervals"
    caption = (
        f"{found.get('split', 'test').capitalize()} accuracy before training and at the last epoch, and the gain in "
        f"points, with {level} over problems and seeds. Steps and training samples are means over seeds. "
        f"Scorer version {found['scorer_version']}."
    )
    differ = len({row["problems"] for row in found["rows"]}) > 1  # then the table itself says so, wherever it is copied
    keys = _varied_keys(found)
    header = [
        "Arm",
        *(["Problems"] if differ else []),
        *keys,
        "Seeds",
        "Steps",
        "Samples",
        "Score",
        "Start",
        "End",
        "Gain",
    ]
    tables = [Table(header, [_scores(row, score, differ, keys) for row in found["rows"] for score in SCORES], caption)]
    if found["comparisons"]:
        caption = (
            f"Final scores minus those of '{found['baseline']}', in points, paired by seed and by problem, with "
            f"{level} over both. p has Holm's correction over the rows."
        )
        rows = []
        for label in dict.fromkeys(each["b"] for each in found["comparisons"]):
            pairs = [_comparison(found, label, score) for score in SCORES]
            cells = [(points(each["difference"], each["interval"]), number(each["p_holm"], ".2g")) for each in pairs]
            rows.append([label, str(len(pairs[0]["seeds"])), *(cell for both in cells for cell in both)])
        tables.append(
            Table(["Arm", "Shared seeds", "Strict difference", "p", "Lenient difference", "p"], rows, caption)
        )
    return tables


def _varied_keys(found: Found) -> list[str]:
    return list(dict.fromkeys(key for row in found["rows"] for key in row.get("cell", {})))


def _scores(row: Found, score: str, names_problems: bool, keys: Sequence[str]) -> list[str]:
    about = [row["label"], f"{row['n']:,} {row['dataset']}"] if names_problems else [row["label"]]
    about += [as_typed(row["cell"].get(key, "-")) for key in keys]
    about += [str(len(row["seeds"])), f"{row['steps']:,.0f}", f"{row['samples']:,.0f}"]
    start, end = (percent(each[score], each[f"{score}_interval"]) for each in (row["epochs"][0], row["epochs"][-1]))
    after = [end, points(row["gain"][score]["difference"], row["gain"][score]["interval"])] if row["gain"] else []
    return [*(cell if score == SCORES[0] else "" for cell in about), score, start, *(after or ["-", "-"])]


def _comparison(found: Found, label: str, score: str) -> Found:
    return next((each for each in found["comparisons"] if (each["b"], each["score"]) == (label, score)), {})


def _csv_line(row: Found, found: Found) -> dict[str, object]:
    line: dict[str, object] = {
        key: csv_text(row[key]) for key in ("label", "study", "arm", "model", "dataset", "problems")
    }
    line |= {
        "n": row["n"],
        "seeds": len(row["seeds"]),
        "steps": f"{row['steps']:.10g}",
        "samples": f"{row['samples']:.12g}",
    }
    line |= {csv_text(key): csv_value(row["cell"].get(key, "")) for key in _varied_keys(found)}
    values: dict[str, float | None] = {}

    def add(name: str, value: float | None, interval: Sequence[float] | None) -> None:
        values.update(zip((name, f"{name}_low", f"{name}_high"), (value, *(interval or (None, None))), strict=True))

    for score in SCORES:
        for when, epoch in (("start", row["epochs"][0]), ("end", row["epochs"][-1] if row["gain"] else {})):
            add(f"{score}_{when}", epoch.get(score), epoch.get(f"{score}_interval"))
        gain = row["gain"][score] if row["gain"] else {}
        add(f"{score}_gain", gain.get("difference"), gain.get("interval"))
        if found["baseline"]:
            pair = _comparison(found, row["label"], score)
            add(f"{score}_difference", pair.get("difference"), pair.get("interval"))
            values[f"{score}_p_holm"] = pair.get("p_holm")
    for name, value in values.items():
        line[name] = "" if value is None else format(value, ".6g" if name.endswith("p_holm") else "z.6f")
    return line
