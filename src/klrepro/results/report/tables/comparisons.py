"""Tables that hold one arm against another."""

from klrepro.results.analysis.comparisons import Comparison, TrainingReward
from klrepro.results.analysis.verdicts import describe_ratio
from klrepro.results.report.parts import Table
from klrepro.results.report.phrases import as_typed
from klrepro.results.report.results import Results
from klrepro.util.wording import number, percent, points


def final_scores(results: Results) -> Table:
    rows = []
    for comparison in results.summary.comparisons:
        differences = zip(comparison.seeds, comparison.differences, strict=True)
        by_seed = ", ".join(f"{seed}: {points(difference)}" for seed, difference in differences)
        detectable = None if comparison.smallest_detectable is None else 100 * comparison.smallest_detectable
        rows.append([*_difference(comparison), by_seed, number(comparison.p_holm, ".2g"), number(detectable, ".1f")])
    return Table(["Arms", "Score", "Difference", "By seed", "p", "Detectable"], rows)


def tests_at_equal_samples(results: Results) -> Table:
    rows = []
    for pair in results.summary.equal_samples:
        for comparison in pair.comparisons:
            rows.append([*_difference(comparison), f"{pair.tested_at:,}", number(comparison.p_holm, ".2g")])
    return Table(["Arms", "Score", "Difference", "Samples of each", "p"], rows)


def rewards_at_equal_samples(results: Results) -> Table:
    def cell(training: TrainingReward) -> str:
        return f"{training.reward:.3f} in epoch {training.epoch}"

    rows = [
        [pair.arm, pair.against, f"{pair.trained_at:,}", cell(pair.training), cell(pair.training_against)]
        for pair in results.summary.equal_samples
        if pair.training and pair.training_against and not pair.comparisons
    ]
    return Table(["Arm", "Against", "Samples of each", "Its reward", "The other's"], rows)


def kl_pull(results: Results) -> Table:
    rows = []
    for pull in results.summary.kl_pull:
        change = number(pull.difference, "+.2g")
        if pull.interval:
            change += " ({:+.2g} to {:+.2g})".format(*pull.interval)
        last = results.summary.arm(pull.arm).epochs[-1]
        rows.append([pull.arm, number(pull.kl), change, percent(last.strict, last.strict_interval)])
    return Table(["Arm", "KL in the last epoch", "Minus that without a term", "Strict after"], rows)


def collapse(results: Results) -> Table:
    rows = [
        [
            f"{risk.lr:g}",
            *(f"{rate.collapsed} of {rate.runs}" for rate in (risk.with_kl, risk.without_kl)),
            describe_ratio(risk),
            f"{risk.seeds_needed or 'very many'} (from a rate of {risk.assumed_rate:.0%})",
        ]
        for risk in results.summary.collapse
    ]
    needed = f"Seeds an arm to show a ratio of {results.study.protocol.collapse.ratio:g}"
    return Table(["Learning rate", "With KL", "Without KL", "Risk ratio", needed], rows)


def collapse_by_rule(results: Results) -> Table:
    rows = []
    for risk, by_rule in zip(results.summary.collapse, results.summary.collapse_by_rule, strict=True):
        for count in by_rule.counts:
            rule = [count.split, " or ".join(count.scores), f"{count.share_of_best:.0%}"]
            with_kl = f"{count.with_kl} of {risk.with_kl.runs}"
            without_kl = f"{count.without_kl} of {risk.without_kl.runs}"
            rows.append([f"{risk.lr:g}", *rule, with_kl, without_kl])
    return Table(["Learning rate", "Problems", "Score", "Share of the best", "With KL", "Without KL"], rows)


def grid(results: Results) -> Table:
    """The cells' dev scores. Only the chosen cell gets a test score, so that no reader chooses by it."""
    choice = results.summary.choice
    shows_test = choice.is_final and not results.summary.hides_test
    header = ["Arm", *choice.keys, "Seeds", "Strict dev", "Lenient dev"]
    if shows_test:
        header.append("Strict test, if chosen")
    rows = []
    for candidate in choice.candidates:
        arm = results.summary.arm(candidate.arm)
        settings = [as_typed(candidate.cell.get(key, "-")) for key in choice.keys]
        row = [candidate.cell_of or candidate.arm, *settings, str(len(arm.seeds))]
        row += [percent(candidate.strict, candidate.strict_interval), percent(candidate.lenient)]
        if shows_test:
            end = arm.epochs[-1]
            row.append(percent(end.strict, end.strict_interval) if candidate.arm == choice.best[0] else "-")
        rows.append(row)
    return Table(header, rows)


def _difference(comparison: Comparison) -> list[str]:
    arms = f"{comparison.b} minus {comparison.a}"
    return [arms, comparison.score, points(comparison.difference, comparison.interval)]
