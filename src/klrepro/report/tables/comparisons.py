"""Tables that hold one arm against another."""

from klrepro.analysis.comparisons import Comparison
from klrepro.analysis.equal_samples import TrainingReward
from klrepro.analysis.findings import describe_ratio
from klrepro.report.parts import Table
from klrepro.report.results import Results
from klrepro.util.numbers import number, percent, points


def final_scores(results: Results) -> Table:
    rows = []
    for each in results.summary.comparisons:
        by_seed = ", ".join(f"{seed}: {points(gap)}" for seed, gap in zip(each.seeds, each.differences, strict=True))
        detectable = None if each.smallest_detectable is None else 100 * each.smallest_detectable
        rows.append([*_difference(each), by_seed, number(each.p_holm, ".2g"), number(detectable, ".1f")])
    return Table(["Arms", "Score", "Difference", "By seed", "p", "Detectable"], rows)


def tests_at_equal_samples(results: Results) -> Table:
    rows = [
        [*_difference(each), f"{pair.tested_at:,}", number(each.p_holm, ".2g")]
        for pair in results.summary.equal_samples
        for each in pair.comparisons
    ]
    return Table(["Arms", "Score", "Difference", "Samples of each", "p"], rows)


def rewards_at_equal_samples(results: Results) -> Table:
    def cell(found: TrainingReward) -> str:
        return f"{found.reward:.3f} in epoch {found.epoch}"

    rows = [
        [pair.arm, pair.against, f"{pair.trained_at:,}", cell(pair.training), cell(pair.training_against)]
        for pair in results.summary.equal_samples
        if pair.training and pair.training_against and not pair.comparisons
    ]
    return Table(["Arm", "Against", "Samples of each", "Its reward", "The other's"], rows)


def kl_pull(results: Results) -> Table:
    rows = []
    for pull in results.summary.kl_pull:
        change, last = number(pull.difference, "+.2g"), results.summary.arm(pull.arm).epochs[-1]
        if pull.interval:
            change += " ({:+.2g} to {:+.2g})".format(*pull.interval)
        rows.append([pull.arm, number(pull.kl), change, percent(last.strict, last.strict_interval)])
    return Table(["Arm", "KL", "Minus that without a term", "Strict"], rows)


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
    rows = [
        [
            f"{risk.lr:g}",
            count.split,
            " or ".join(count.scores),
            f"{count.share_of_best:.0%}",
            f"{count.with_kl} of {risk.with_kl.runs}",
            f"{count.without_kl} of {risk.without_kl.runs}",
        ]
        for risk, by_rule in zip(results.summary.collapse, results.summary.collapse_by_rule, strict=True)
        for count in by_rule.counts
    ]
    return Table(["Learning rate", "Problems", "Score", "Share of the best", "With KL", "Without KL"], rows)


def _difference(each: Comparison) -> list[str]:
    return [f"{each.b} minus {each.a}", each.score, points(each.difference, each.interval)]
