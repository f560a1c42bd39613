"""What a study observed about each claim, and the verdict that this would carry if the study were in scope."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from klrepro.analysis.collapse import CollapseRisk
from klrepro.analysis.study import Study
from klrepro.protocol.health import limits_on
from klrepro.protocol.intervals import Interval, accuracy_interval, mean_interval, risk_ratio_interval
from klrepro.protocol.rules import Accuracy
from klrepro.protocol.tolerance import Verdict, against_tolerance, collapse_verdict, judge_start

_HEALTH_READINGS = {
    "reference_kl": ("mean_kl", "Mean KL to the reference"),
    "warmup_ppo_kl": ("warmup_ppo_kl", "Mean size of ppo_kl in the warm-up"),
    "update_seconds": ("update_seconds", "Seconds for the actor's update"),
}


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    text: str
    seeds: int | None = None
    """How many the verdict rests on. None if more could not change it."""


def find_accuracy(study: Study, claim: Accuracy) -> Finding | None:
    (name,) = claim.scope.arms
    if not (arm := study.arms.get(name)):
        return None
    runs, confidence = study.ended[name], study.protocol.confidence_of_verdicts
    verdicts, sentences = {}, []
    for when, claimed, score in (("before", claim.start, arm.epochs[0]), ("after", claim.end, arm.epochs[-1])):
        if claimed is not None:
            by_seed = [run.at(score.epoch).share("strict") for run in runs]
            low, high = accuracy_interval(by_seed, runs[0].manifest.problems["test"], confidence)
            verdicts[when] = against_tolerance((low, high), claimed - claim.tolerance, claimed + claim.tolerance)
            sentences.append(
                f"{score.strict:.1%} ({low:.1%} to {high:.1%}; lenient {score.lenient:.1%}) {when} training"
            )
    text = f"{name} scored {' and '.join(sentences)}."
    if stopped := sum(run.manifest.status == "stopped" for run in runs):
        text += f" {stopped} of its {len(arm.seeds)} runs stopped early."
    if len(arm.seeds) == 1:
        text += " With one seed, the intervals cover the choice of problems only."
    return Finding(_all_of(verdicts.values()), text, None if verdicts.get("before") == "not reproduced" else len(runs))


def find_start(study: Study) -> Finding | None:
    if not study.arms or study.first.model.name != study.protocol.accuracy.scope.model:
        return None
    start = next(iter(study.arms.values())).epochs[0]
    return Finding(*judge_start(start.strict, study.first.problems["test"], study.protocol))


def find_collapse(study: Study) -> Finding | None:
    claim = study.protocol.collapse
    if not study.collapse:
        return None
    text = " ".join(_describe_risk(risk, study.protocol.confidence_of_verdicts) for risk in study.collapse)
    for risk in study.collapse:
        if risk.with_kl.arm in claim.scope.arms:
            with_kl, without_kl = ((rate.collapsed, rate.runs) for rate in (risk.with_kl, risk.without_kl))
            return Finding(collapse_verdict(with_kl, without_kl, study.protocol), text, min(with_kl[1], without_kl[1]))
    return Finding("inconclusive", text)


def find_overlap_idle(study: Study) -> Finding | None:
    claim = study.protocol.overlap_idle
    (arm,) = claim.scope.arms
    shares = [share for run in study.ended.get(arm, []) if (share := run.training.gpu_idle_share) is not None]
    if not shares:
        return None
    interval = mean_interval(shares, study.protocol.confidence_of_verdicts)
    text = f"In {arm} the GPUs' idle share was {_with_interval(fmean(shares), interval, '.1%')}."
    return Finding(against_tolerance(interval, *claim.within), text, len(shares))


def find_overlap_variance(study: Study) -> Finding | None:
    claim = study.protocol.overlap_variance
    low_arm, high_arm = claim.scope.arms
    low, high = (
        {run.manifest.seed: run.training.kl_variance for run in study.ended.get(arm, [])} for arm in claim.scope.arms
    )
    logs = [math.log(above / below) for seed, below in low.items() if below and (above := high.get(seed))]
    if not logs:
        return None
    ends = mean_interval(logs, study.protocol.confidence_of_verdicts)
    interval = (math.exp(ends[0]), math.exp(ends[1])) if ends else None
    ratio = _with_interval(math.exp(fmean(logs)), interval, ".3g")
    text = f"The variance of KL's changes in {high_arm}, as a multiple of that in {low_arm}, was {ratio}."
    return Finding(against_tolerance(interval, claim.at_least, math.inf), text, len(logs))


def find_health(study: Study) -> Finding | None:
    protocol, (arm,) = study.protocol, study.protocol.health.scope.arms
    runs = study.ended.get(arm, [])
    unharmed = [run for run in runs if run.manifest.status == "complete" and not run.training.rollbacks]
    good = [run for run in unharmed if not run.has_collapsed(protocol.collapse_rule)]
    if not good:
        return Finding("inconclusive", f"No run of {arm} ended without a rollback or a collapse.") if runs else None
    limits = min((limits_on(run.manifest.hardware, protocol.health) for run in good), key=len)
    verdicts: list[Verdict] = []
    sentences = []
    for name, (field, description) in _HEALTH_READINGS.items():
        values = [value for run in good if (value := getattr(run.training, field)) is not None]
        interval = mean_interval(values, protocol.confidence_of_verdicts)
        verdicts.append(against_tolerance(interval, -math.inf, limits[name]) if name in limits else "inconclusive")
        if values and name in limits:
            sentences.append(f"{description}: {_with_interval(fmean(values), interval, '.2g')}.")
    if "update_seconds" not in limits:
        cards = protocol.health.timed_on
        sentences.append(f"The time limit is judged only on {cards.name} cards of {cards.memory_gb:g} GB.")
    return Finding(_all_of(verdicts), " ".join(sentences), len(good))


def describe_ratio(risk: CollapseRisk) -> str:
    low, high = risk.interval
    ratio = "undefined" if risk.ratio is None else f"{risk.ratio:.3g}"
    return f"{ratio} ({low:.3g} to {'infinity' if high is None else format(high, '.3g')})"


def _describe_risk(risk: CollapseRisk, confidence: float) -> str:
    counts = (risk.without_kl.collapsed, risk.without_kl.runs, risk.with_kl.collapsed, risk.with_kl.runs)
    low, high = risk_ratio_interval(*counts, confidence)
    risk = replace(risk, interval=(low, high if math.isfinite(high) else None))
    without, with_kl = (f"{rate.collapsed} of {rate.runs}" for rate in (risk.without_kl, risk.with_kl))
    return (
        f"At learning rate {risk.lr:g}, {without} runs collapsed without KL and {with_kl} with it; "
        f"the ratio is {describe_ratio(risk)}."
    )


def _all_of(verdicts: Iterable[Verdict]) -> Verdict:
    worst_first: Sequence[Verdict] = ("not reproduced", "inconclusive", "reproduced")
    return min(verdicts, key=worst_first.index)


def _with_interval(value: float, interval: Interval | None, style: str) -> str:
    ends = f"{interval[0]:{style}} to {interval[1]:{style}}" if interval else "one seed, so no interval"
    return f"{value:{style}} ({ends})"
