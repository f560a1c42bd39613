"""What a reader meets first: the study's own finding in plain words, and what to beware of."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from klrepro.analysis.arms import ArmResult
from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.analysis.verdicts import Claim, judge_claims, why_out_of_scope
from klrepro.protocol.intervals import Interval
from klrepro.record.history import HANDOVER_ALERT, NO_FLASH_ATTN
from klrepro.report.names import arm_labels, listed, model_label, problems_label, run_names
from klrepro.report.sweeps import sweep_finding

_WITHOUT_A_STUDY = ("speed", "memory")


def claims_in_plain_words(study: Study) -> list[Claim]:
    """A claim that belongs to another study says what that study is, which its name does not tell a newcomer."""

    def reworded(claim: Claim) -> Claim:
        if claim.verdict != "not tested" or claim.id in _WITHOUT_A_STUDY:
            return claim
        scope = study.protocol.scope_of(claim.id, study.first.study)
        is_elsewhere = (scope.study, scope.base) != (study.first.study, study.first.base)
        if not (is_elsewhere and claim.reason == why_out_of_scope(study, scope)):
            return claim
        what = f"{model_label(scope.model)} on {problems_label(scope.dataset)} with {scope.gpus} GPU"
        how = f"study={scope.study}" + f" base={scope.base}" * bool(scope.base)
        return replace(claim, reason=f"That takes another experiment: {what}{'s' * (scope.gpus != 1)} ({how}).")

    return [reworded(claim) for claim in judge_claims(study)]


def finding(study: Study, claims: Sequence[Claim]) -> str:
    """A verdict comes first if there is one, and otherwise what the study itself saw."""
    told = {
        claim.id: f"The {_whose(claim)}claim '{study.protocol.claims[claim.id]}' is {claim.verdict.upper()}. "
        + claim.reason
        for claim in claims
    }
    verdicts = [told[claim.id] for claim in claims if claim.verdict != "not tested"]
    untested = [told["accuracy"]] * (claims[0].verdict == "not tested")
    seen = _training(study) if study.trains else _start(study)
    last = ["Nothing below is a verdict on the post."] * (not verdicts)
    return " ".join(filter(None, [*verdicts, *seen, *untested, *last]))


def cautions(study: Study) -> list[str]:
    def runs_that(test: Callable[[RunResult], object]) -> list[tuple[str, int]]:
        return [(run.manifest.arm, run.manifest.seed) for run in study.runs if test(run)]

    groups = {
        "unfinished, and left out of the means": runs_that(lambda run: not run.has_ended) + study.not_started,
        "stopped by the guard, and counted at their last evaluated epoch": runs_that(
            lambda run: run.manifest.status == "stopped"
        ),
        "collapsed, and counted as they are": runs_that(lambda run: run.has_collapsed(study.protocol.collapse_rule)),
        "rolled back by the guard, and continued at a lower learning rate": runs_that(
            lambda run: run.training.rollbacks
        ),
        "continued under GRPO, and shown apart": runs_that(lambda run: run.arm != run.manifest.arm),
        "trained without flash-attn and without packing, which changes only time and memory": runs_that(
            lambda run: run.history.last(NO_FLASH_ATTN)
        ),
        "answers may not have come from the trained weights": runs_that(
            lambda run: any(alert.get("name") == HANDOVER_ALERT for alert in run.history.of("alert"))
        ),
    }
    total = len(study.runs) + len(study.not_started)
    lines = [f"{len(runs)} of {total} runs: {what} ({run_names(runs)})." for what, runs in groups.items() if runs]
    return lines + ["The protocol has changed since these runs were made."] * study.protocol_changed


def _whose(claim: Claim) -> str:
    return "post's " * (claim.id != "origin_accuracy")  # which is verl's


def _test_problems(study: Study) -> str:
    name, count = study.first.dataset.name, study.first.problems["test"]
    what = "generated word problems" if name == "generated" else f"test problems of {problems_label(name)}"
    return f"{count:,} {what}" + " (not GSM8K)" * (name != "gsm8k")


def _start(study: Study) -> list[str]:
    return [
        f"Untrained, {model_label(study.first.model.name)} solves {arm.epochs[0].strict:.1%} of "
        f"{_test_problems(study)} in the required format, and {arm.epochs[0].lenient:.1%} if the right number counts "
        "in any form."
        for arm in list(study.arms.values())[:1]
    ] or ["The evaluation has not ended."]


def _training(study: Study) -> list[str]:
    if not study.arms:
        return ["No run has ended yet."]
    labels, (lead, *others) = arm_labels(study), study.arms.values()
    before, after, seeds = lead.epochs[0], lead.epochs[-1], len(lead.seeds)
    name = f"{labels[lead.arm]}," if "," in labels[lead.arm] else labels[lead.arm]
    scores = (
        f"{name} took {model_label(study.first.model.name)} from {before.strict:.1%} to {after.strict:.1%} on "
        f"{_test_problems(study)}, {f'as a mean of {seeds} seeds' if seeds > 1 else 'with one seed'}."
    )
    return [sweep_finding(study), scores, _format_part(lead), *([_other_arms(study, others)] if others else [])]


def _format_part(arm: ArmResult) -> str:
    strict, lenient = arm.gain.strict, arm.gain.lenient
    if _holds_zero(strict.interval):
        what = "That is no clear change."
    elif strict.difference < 0:
        what = "That is a loss."
    elif lenient.difference <= 0:
        what = "The gain is all answer format."
    else:
        what = f"The gain is {'' if arm.gain.format_part > lenient.difference else 'not '}mostly answer format."
    change = (
        "no clear change"
        if _holds_zero(lenient.interval)
        else f"a clear {'gain' if lenient.difference > 0 else 'loss'}"
    )
    return (
        f"{what} If the right number counts in any form, the score went from {arm.epochs[0].lenient:.1%} to "
        f"{arm.epochs[-1].lenient:.1%}: {change}."
    )


def _other_arms(study: Study, others: Sequence[ArmResult]) -> str:
    labels, ends = arm_labels(study), [arm.epochs[-1].strict for arm in others]
    if len(others) > 2:
        text = f"The other {len(others)} arms ended at {min(ends):.1%} to {max(ends):.1%}"
    else:
        each = [f"{end:.1%} ({labels[arm.arm]})" for arm, end in zip(others, ends, strict=True)]
        text = f"The other arm{'s' * (len(others) > 1)} ended at {listed(each)}"
    tested = [(each, each.p_holm) for each in study.comparisons if each.score == "strict" and each.p_holm is not None]
    if not tested:
        return f"{text}; these seeds allow no test between arms."
    wins = [
        " clearly beat ".join(labels[arm] for arm in ((each.b, each.a) if each.difference > 0 else (each.a, each.b)))
        for each, p in tested
        if p < 1 - study.protocol.confidence
    ]
    if not wins:
        return f"{text}; no arm is clearly better than another."
    return f"{text}. {'; '.join(wins)}."


def _holds_zero(interval: Interval) -> bool:
    return interval[0] <= 0 <= interval[1]
