"""A grid's table, with a column for each varied key."""

from klrepro.report.parts import Table
from klrepro.report.repeat import as_typed
from klrepro.report.results import Results
from klrepro.util.numbers import percent


def grid(results: Results) -> Table:
    """Only the chosen cell gets a test score here, so that no reader chooses by it."""
    summary, rows = results.summary, []
    choice, shows_test = summary.choice, summary.choice.is_final and not summary.hides_test
    for each in choice.candidates:
        arm = summary.arm(each.arm)
        row = [
            each.cell_of or each.arm,
            *(as_typed(each.cell.get(key, "-")) for key in choice.keys),
            str(len(arm.seeds)),
        ]
        row += [percent(each.strict, each.strict_interval), percent(each.lenient)]
        if shows_test:
            end = arm.epochs[-1]
            row.append(percent(end.strict, end.strict_interval) if each.arm == choice.best[0] else "-")
        rows.append(row)
    header = ["Arm", *choice.keys, "Seeds", "Strict dev", "Lenient dev"]
    return Table([*header, "Strict test, if chosen"] if shows_test else header, rows)
