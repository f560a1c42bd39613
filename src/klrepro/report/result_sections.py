"""The sections on what came out: verdicts, accuracy and comparisons."""

from collections.abc import Sequence

from klrepro.analysis.arms import ArmResult, gains
from klrepro.analysis.comparisons import Comparison
from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import Claim
from klrepro.record.scores import SCORES
from klrepro.report.accuracy_charts import by_cost, by_epoch, gains_chart
from klrepro.report.method import describe_decoding, describe_reward, describe_sampling
from klrepro.report.parts import Section, Table
from klrepro.report.sweeps import collapse_table
from klrepro.util.numbers import number, percent, points


def verdicts(study: Study, claims: Sequence[Claim]) -> Section:
    rows = [
        [
            study.protocol.claims[claim.id],
            claim.verdict,
            claim.reason + f" Seen here: {claim.observed}" * bool(claim.observed),
        ]
        for claim in claims
    ]
    text = (
        "By the rules in eval/protocol.yaml: 'reproduced' needs the whole interval inside the claim's tolerance, and "
        "'not reproduced' needs it wholly outside. For accuracy the tolerance is "
        f"{100 * study.protocol.accuracy.tolerance:g} points."
    )
    if study.protocol.verdict_confidence:
        text += f" The intervals in this table are {study.protocol.verdict_confidence:.0%}: two one-sided tests."
    if not study.protocol.collapse.within:
        text += " For collapse, 'reproduced' needs it above 1, and 'not reproduced' below the claimed ratio."
    return Section("Verdicts", text, tables=[Table(["Claim", "Verdict", "Why"], rows)])


def main_table(study: Study) -> Table:
    header = ["Arm", "Seeds", "Strict before", "Strict after", "Lenient before", "Lenient after"]
    rows = []
    for arm in study.arms.values():
        ends = (arm.epochs[0], arm.epochs[-1])
        cells = [percent(end.strict, end.strict_interval) for end in ends]
        rows.append(
            [arm.arm, str(len(arm.seeds)), *cells, *(percent(end.lenient, end.lenient_interval) for end in ends)]
        )
    return Table(header, rows)


def accuracy(study: Study, reference: Summary | None) -> Section:
    text = (
        f"{describe_decoding(study)} answers to {study.first.problems['test']:,} test problems. 'After' is the last "
        "epoch, never the best. Thin lines are single seeds. Bands and brackets are "
        f"{study.protocol.confidence:.0%} intervals over problems and, where an arm has more than one, seeds."
    )
    tables = [main_table(study), _end_of_stable_phase(study), *([_beside(study, reference)] if reference else [])]
    return Section("Accuracy", text, by_epoch(study, reference), tables)


def cost(study: Study) -> Section:
    text = f"{describe_sampling(study)} Abandoned steps count here; start-up and evaluations do not."
    return Section("Accuracy for the cost", text, by_cost(study))


def strict_against_lenient(study: Study) -> Section:
    text = (
        "Strict is verl's rule: the number must follow '#### '. Lenient takes the final answer in any form. The format "
        f"part is the strict gain minus the lenient one. Gains are in points. {describe_reward(study)}"
    )
    header = ["Arm", "Strict gain", "Lenient gain", "Format part", "In format, before and after", "Truncated, likewise"]
    table = Table(header, [_gain_row(arm) for arm in study.arms.values()])
    return Section("Strict against lenient", text, [gains_chart(study)], [table, _baseline(study)])


def comparisons(study: Study) -> Section:
    text = (
        "Final test scores in points, paired by seed, so the intervals are over seeds, on these problems. p is from a "
        "paired t test, with Holm's correction over the pairs for each score. 'Detectable' is the smallest true "
        f"difference that these seeds would show with a power of {study.protocol.power:.0%}, after that correction."
    )
    header = ["Arms", "Score", "Difference", "By seed", "p", "Detectable"]
    notes = " ".join(dict.fromkeys(each.note for each in study.comparisons if each.note))
    tables = [Table(header, [_comparison_row(each) for each in study.comparisons], notes), _runs(study)]
    tables += [collapse_table(study)] * (study.first.study != "collapse")  # which has it in its own section
    return Section("Comparison", text, tables=[*tables, _reevaluations(study)])


def _end_of_stable_phase(study: Study) -> Table:
    ends = {name: arm.epochs[arm.end_of_stable_epoch] for name, arm in study.arms.items() if arm.end_of_stable_epoch}
    rows = [
        [name, str(end.epoch), percent(end.strict, end.strict_interval), percent(end.lenient, end.lenient_interval)]
        for name, end in ends.items()
    ]
    return Table(["Arm", "Epoch", "Strict", "Lenient"], rows, "The last evaluation before the acceleration phase.")


def _beside(study: Study, reference: Summary) -> Table:
    rows = []
    for theirs in reference["arms"]:
        if ours := study.arms.get(theirs["arm"]):
            here, there = ours.epochs[-1], theirs["epochs"][-1]
            then = [percent(there["strict"], there["strict_interval"]), str(len(theirs["seeds"])), str(there["epoch"])]
            rows.append([ours.arm, percent(here.strict, here.strict_interval), *then])
    caption = "Final strict scores, beside the committed reference result for this study, model and problems."
    return Table(["Arm", "Here", "Reference", "Its seeds", "Its epochs"], rows, caption)


def _gain_row(arm: ArmResult) -> list[str]:
    before, after = arm.epochs[0], arm.epochs[-1]
    return [
        arm.arm,
        *(points(gain.difference, gain.interval) for gain in (arm.gain.strict, arm.gain.lenient)),
        points(arm.gain.format_part),
        f"{before.format_rate:.0%}, {after.format_rate:.0%}",
        f"{before.truncated:.0%}, {after.truncated:.0%}",
    ]


def _baseline(study: Study) -> Table:
    rows = [
        [str(each.shots), percent(each.strict, each.strict_interval), percent(each.lenient, each.lenient_interval)]
        for each in filter(None, [study.baseline])
    ]
    return Table(["Examples", "Strict", "Lenient"], rows, "The starting model, untrained, when shown worked examples.")


def _comparison_row(each: Comparison) -> list[str]:
    by_seed = ", ".join(f"{seed}: {points(value)}" for seed, value in zip(each.seeds, each.differences, strict=True))
    detectable = number(each.smallest_detectable and 100 * each.smallest_detectable, ".1f")
    difference = points(each.difference, each.interval)
    return [f"{each.b} minus {each.a}", each.score, difference, by_seed, number(each.p_holm, ".2g"), detectable]


def _runs(study: Study) -> Table:
    header = ["Arm", "Seed", "Status", "Epoch", "Strict", "Lenient", "Strict gain", "p"]
    header += [f"{change}, {score}" for score in SCORES for change in ("Fixed", "Broken")]
    rows = [_run_row(run, study) for run in study.runs]
    rows += [[arm, str(seed), "not started", *["-"] * (len(header) - 3)] for arm, seed in study.not_started]
    caption = (
        "Every run, at its last evaluated epoch. p is McNemar's exact test of before against after. Fixed problems "
        "were wrong before training and right after it, and broken ones the reverse."
    )
    return Table(header, rows, caption)


def _run_row(run: RunResult, study: Study) -> list[str]:
    scores = ["-"] * 9
    if run.test:
        last, both = run.test[-1], gains([run], study.protocol.confidence)
        gain = both.strict
        scores = [f"{len(run.test) - 1} of {run.manifest.epochs}", percent(last.share("strict"))]
        scores += [percent(last.share("lenient")), points(gain.difference, gain.interval), number(gain.p, ".2g")]
        scores += [f"{count:,.0f}" for each in (both.strict, both.lenient) for count in (each.fixed, each.broken)]
    status = run.manifest.status + ", collapsed" * run.has_collapsed(study.protocol.collapse_rule)
    return [run.arm, str(run.manifest.seed), status, *scores]


def _reevaluations(study: Study) -> Table:
    rows = [
        [
            each.arm,
            str(each.seed),
            each.engine,
            *map(percent, (each.strict, each.lenient, each.same_text, each.same_score)),
        ]
        for each in study.reevaluations
    ]
    caption = "Each exported actor, evaluated again outside training, against its answers in training."
    if samples := sorted({each.problems for each in study.reevaluations if each.problems}):
        caption += f" This check asks only the first {' or '.join(map(str, samples))} test problems."
    return Table(["Arm", "Seed", "Engine", "Strict", "Lenient", "Same text", "Same strict score"], rows, caption)
