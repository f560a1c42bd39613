"""The report and the LaTeX table as version 1 wrote them, made from today's parts wherever those are unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from klrepro.analysis.comparisons import Comparison
from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import Claim, judge_claims
from klrepro.protocol.power import smallest_detectable
from klrepro.recipe.load import RECIPES
from klrepro.report.content import build_report
from klrepro.report.escaping import one_line
from klrepro.report.parts import Report, Section, Table
from klrepro.report.result_sections import comparisons, main_table, verdicts
from klrepro.report.sweeps import sweep_sections
from klrepro.util.yaml_text import read_yaml

_LATEX_NAMES = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde", "<": "less", ">": "greater"}
_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {char: f"\\text{name}{{}}" for char, name in _LATEX_NAMES.items()}
_LATEX |= {char: f"{{{char}}}" for char in "[*"}


def first_report(study: Study, reference: Summary | None) -> Report:
    """It names its sections, so one that is added to today's report needs no change here."""
    today, claims = build_report(study, reference), [without_caveats(claim) for claim in judge_claims(study)]
    section = {each.title: each for each in today.sections}
    sections = [
        section["What ran"],
        verdicts(study, claims),
        *sweep_sections(study),
        *(section[title] for title in ("Accuracy", "Accuracy for the cost", "Strict against lenient")),
        _comparison(study),
        _with_table(section["KL"], 0, _without_means),
        section["Length and entropy"],
        section["Time"],
        _with_table(section["Departures from the post"], 0, _with_every_note),
        section["Published figures"],
        section["Provenance"],
    ]
    return Report(today.title, _finding(study, claims), _cautions(study), sections, lists_contents=False)


def first_latex_table(study: Study) -> str:
    table, first, escapes = main_table(study), study.first, str.maketrans(_LATEX)
    header, *rows = (
        " & ".join(one_line(cell).translate(escapes) for cell in row) + r" \\" for row in [table.header, *table.rows]
    )
    about = f"{first.model.name} on {first.dataset.name}; {study.protocol.confidence:.0%} intervals. Needs booktabs."
    lines = [f"% {one_line(about)}", r"\begin{tabular}{lrrrrr}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def without_caveats(claim: Claim) -> Claim:
    return replace(claim, reason=claim.reason.removesuffix("".join(f" {each}" for each in claim.caveats)), caveats=[])


def detectable_before_holm(each: Comparison, study: Study) -> float | None:
    rules = (study.protocol.confidence, study.protocol.power)
    return None if each.smallest_detectable is None else smallest_detectable(each.differences, *rules)


def _finding(study: Study, claims: Sequence[Claim]) -> str:
    tested = [claim for claim in claims if claim.verdict != "not tested"]
    sentences = [
        f"The claim '{study.protocol.claims[claim.id]}' is {claim.verdict.upper()}. {claim.reason}"
        for claim in claims
        if claim is claims[0] or claim in tested
    ]
    return " ".join(sentences + ["Nothing below is a verdict on the post."] * (not tested))


def _cautions(study: Study) -> list[str]:
    runs, total = study.runs, len(study.runs) + len(study.not_started)
    counts = {
        "unfinished, and left out of the means": sum(not run.has_ended for run in runs) + len(study.not_started),
        "stopped by the guard, and counted at their last evaluated epoch": sum(
            run.manifest.status == "stopped" for run in runs
        ),
        "collapsed, and counted as they are": sum(run.has_collapsed(study.protocol.collapse_rule) for run in runs),
        "continued under GRPO, and shown apart": sum(run.arm != run.manifest.arm for run in runs),
    }
    cautions = [f"{count} of {total} runs: {what}." for what, count in counts.items() if count]
    return cautions + ["The protocol has changed since these runs were made."] * study.protocol_changed


def _comparison(study: Study) -> Section:
    def with_the_guard(runs: Table) -> Table:
        guard = [[str(run.training.rollbacks), f"{run.training.final_lr:g}"] for run in study.runs]
        guard += [["-", "-"]] * len(study.not_started)
        return Table(
            [*runs.header[:8], "Rollbacks", "Final rate"],
            [[*row[:8], *more] for row, more in zip(runs.rows, guard, strict=True)],
            runs.caption.partition(" Fixed")[0],
        )

    uncorrected = [replace(each, smallest_detectable=detectable_before_holm(each, study)) for each in study.comparisons]
    section = _with_table(comparisons(replace(study, comparisons=uncorrected)), 1, with_the_guard)
    section = _with_table(section, -1, lambda table: replace(table, caption=f"{table.caption} Exports are bfloat16."))
    return replace(section, text=section.text.replace("after that correction", "before that correction"))


def _without_means(table: Table) -> Table:
    header, *rows = ([row[0], *row[3:]] for row in [table.header, *table.rows])
    return Table(header, rows)


def _with_every_note(table: Table) -> Table:
    post = read_yaml(RECIPES / "post.yaml")
    return replace(table, rows=[[*row[:3], post.get(row[0], {}).get("why", "")] for row in table.rows])


def _with_table(section: Section, place: int, change: Callable[[Table], Table]) -> Section:
    tables = list(section.tables)
    tables[place] = change(tables[place])
    return replace(section, tables=tables)
