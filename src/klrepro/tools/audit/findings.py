"""Says what a log shows. The typed dicts are `audit --json`, which has the same keys for every log.

The text names the post, its thresholds and its claims only for a log that is about it.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import TypedDict

from klrepro.results.claims.evidence import find_accuracy
from klrepro.results.claims.protocol import Protocol
from klrepro.tools.audit.speed import BaselineRatios, compare_with_baseline
from klrepro.verl.logs.facts import Facts, facts_of, model_name
from klrepro.verl.logs.lines import Unread
from klrepro.verl.logs.log import Log
from klrepro.verl.metrics import PPO_KL, UPDATE_SECONDS

_MAX_LINES_NAMED = 10
_MAX_SCORES_SHOWN = 12


class ClaimByOneRun(TypedDict):
    id: str
    finding: str
    reason: str


class ValidationScore(TypedDict):
    step: int
    source: str
    score: float


class MetricSpread(TypedDict):
    metric: str
    median: float | None
    max: float | None
    first_over: dict[str, int | None]
    """The first step above each limit."""


class MetricTrend(TypedDict):
    """A metric at its first and its last step. A value is None if it is not finite."""

    metric: str
    first: float | None
    last: float | None


class RunAudit(TypedDict):
    """What one run of a log shows. A value is None where the log does not tell it."""

    model: str | None
    algorithm: str | None
    kl: str | None
    data: str | None
    scorer: str | None
    start: float | None
    end: float | None
    about_the_post: bool
    differences: list[str]
    claim: ClaimByOneRun
    steps: int
    restarts: int
    version: str | None
    validation: list[ValidationScore]
    reward: MetricTrend | None
    response_length: MetricTrend | None
    entropy: MetricTrend | None
    reference_kl: MetricSpread | None
    ppo_kl: MetricSpread | None
    warmup_ppo_kl: float | None
    update_seconds: MetricSpread | None
    first_not_finite: int | None
    tokens_per_second: float | None
    peak_memory_gb: float | None
    baseline: BaselineRatios | None


class UnreadLine(TypedDict):
    line: int
    why: str


class FileAudit(RunAudit):
    """What a whole file shows. The keys of its last run stand at the top too."""

    runs: list[RunAudit]
    unread: list[UnreadLine]


def audit_runs(logs: Sequence[Log], baseline: Log | None, protocol: Protocol) -> FileAudit:
    runs = [audit_log(log, baseline, protocol) for log in logs]
    unread = [UnreadLine(line=unread.line, why=unread.why) for unread in logs[-1].unread]
    return {**runs[-1], "runs": runs, "unread": unread}


def audit_log(log: Log, baseline: Log | None, protocol: Protocol) -> RunAudit:
    facts = facts_of(log)
    kl_name = log.reference_kl_name
    ppo_kl = {step: abs(value) for step, value in log.series(PPO_KL).items()}
    speeds = log.tokens_per_second
    return RunAudit(
        model=facts.model,
        algorithm=facts.algorithm,
        kl=facts.kl,
        data=facts.data,
        scorer=facts.scorer,
        start=facts.start,
        end=facts.end,
        about_the_post=is_about_the_post(log, protocol),
        differences=facts.differences,
        claim=_judge_accuracy(facts, protocol),
        steps=len(log.steps),
        restarts=log.restarts,
        version=log.version or None,
        validation=[
            ValidationScore(step=step, source=source, score=score) for (step, source), score in log.scores.items()
        ],
        reward=_trend(log, log.reward_name),
        response_length=_trend(log, log.length_name),
        entropy=_trend(log, log.entropy_name),
        reference_kl=_spread(kl_name, log.series(kl_name), protocol.kl_thresholds) if kl_name else None,
        ppo_kl=_spread(PPO_KL, ppo_kl, [protocol.health.warmup_ppo_kl, protocol.recipe["guard.limit"]]),
        warmup_ppo_kl=_mean_in_the_warmup(list(ppo_kl.values()), protocol.recipe["kl.warmup_share"]),
        update_seconds=_spread(UPDATE_SECONDS, log.series(UPDATE_SECONDS), [protocol.health.update_seconds]),
        first_not_finite=log.first_step_not_finite,
        tokens_per_second=median(speeds) if speeds else None,
        peak_memory_gb=log.peak_memory_gb,
        baseline=compare_with_baseline(log, baseline, protocol) if baseline else None,
    )


def is_about_the_post(log: Log, protocol: Protocol) -> bool:
    """Tells whether the run has the model and the data of a claim on accuracy, so that it could bear on that claim.

    The post's own model counts under any algorithm, since the score before training is claimed too. The model that
    its figures seem to come from is that of verl's quickstart, and counts only in the claimed experiment.
    """
    facts = facts_of(log)
    post = protocol.accuracy.scope
    origin = protocol.origin_accuracy.scope
    if facts.model == model_name(post.model):
        return log.trains_on(post.dataset) or log.gsm8k_source is not None
    return facts.model == model_name(origin.model) and facts.algorithm == "PPO" and log.trains_on(origin.dataset)


def describe_runs(audit: FileAudit, protocol: Protocol) -> str:
    texts = [_describe_run(run, protocol) for run in audit["runs"]]
    if len(texts) == 1:
        return texts[0]
    return "\n\n".join(f"Run {place} of {len(texts)}\n{text}" for place, text in enumerate(texts, 1))


def describe_unread(path: Path, unread: Sequence[Unread]) -> str:
    count = f"{len(unread):,} lines were" if len(unread) > 1 else "1 line was"
    lines = [f"warning: {path}: {count} not read."]
    lines += [f"  line {named.line}: {named.why}" for named in unread[:_MAX_LINES_NAMED]]
    if len(unread) > _MAX_LINES_NAMED:
        lines.append("  ...")
    return "\n".join(lines)


def _judge_accuracy(facts: Facts, protocol: Protocol) -> ClaimByOneRun:
    has_the_origins_model = facts.model == model_name(protocol.origin_accuracy.scope.model)
    claim = "origin_accuracy" if has_the_origins_model else "accuracy"
    finding = find_accuracy(claim, {"this run": facts}, protocol)
    return ClaimByOneRun(id=claim, finding=finding.finding, reason=finding.reason)


def _mean_in_the_warmup(values: list[float], warmup_share: float) -> float | None:
    warmup = values[: max(1, round(warmup_share * len(values)))]
    if warmup and all(map(math.isfinite, warmup)):
        return fmean(warmup)
    return None


def _trend(log: Log, metric: str | None) -> MetricTrend | None:
    if metric is None:
        return None
    values = [value if math.isfinite(value) else None for value in log.series(metric).values()]
    return MetricTrend(metric=metric, first=values[0], last=values[-1])


def _spread(metric: str, values: Mapping[int, float], limits: list[float]) -> MetricSpread | None:
    if not values:
        return None
    finite = [value for value in values.values() if math.isfinite(value)]
    return MetricSpread(
        metric=metric,
        median=median(finite) if finite else None,
        max=max(finite, default=None),
        first_over={f"{limit:g}": _first_step_over(values, limit) for limit in limits},
    )


def _first_step_over(values: Mapping[int, float], limit: float) -> int | None:
    """NaN counts as over every limit."""
    for step, value in values.items():
        if value > limit or math.isnan(value):
            return step
    return None


def _describe_run(run: RunAudit, protocol: Protocol) -> str:
    lines = [
        *_describe_training(run),
        *_describe_scores(run["validation"]),
        _describe_trend("Reward", run["reward"]),
        _describe_trend("Tokens an answer", run["response_length"]),
        _describe_trend("Entropy", run["entropy"]),
        *_describe_health(run, protocol),
        *_describe_speed(run),
    ]
    if run["about_the_post"]:
        claim = run["claim"]
        lines.append(f"Differs from the post: {'; '.join(run['differences']) or 'in nothing that the log shows'}.")
        lines.append(f"On the claim '{claim['id']}', this run alone: {claim['finding']}. {claim['reason']}")
    return "\n".join(lines)


def _describe_training(run: RunAudit) -> list[str]:
    settings = {"Model": run["model"], "Algorithm": run["algorithm"], "KL": run["kl"], "Training data": run["data"]}
    steps = f"{run['steps']:,} training steps"
    if run["restarts"]:
        steps += f", after {run['restarts']} restarts; steps that were made again count once"
    return [" ".join(f"{title}: {value or 'not in the log'}." for title, value in settings.items()), f"{steps}."]


def _describe_scores(validation: list[ValidationScore]) -> list[str]:
    if not validation:
        return ["Validation: not logged."]
    lines = []
    for source in dict.fromkeys(entry["source"] for entry in validation):
        scores = [entry for entry in validation if entry["source"] == source]
        stride = math.ceil(len(scores) / _MAX_SCORES_SHOWN)
        shown = [*scores[:-1:stride], scores[-1]]
        if len(shown) < len(scores):
            lines.append(f"Validation on {source}, {len(shown)} of {len(scores)} scores:")
        else:
            lines.append(f"Validation on {source}:")
        lines += [f"  step {entry['step']:5}  {entry['score']:.3f}" for entry in shown]
    return lines


def _describe_trend(title: str, trend: MetricTrend | None) -> str:
    if trend is None:
        return f"{title}: not logged."
    first = _or_unknown(trend["first"], ".4g")
    last = _or_unknown(trend["last"], ".4g")
    return f"{title} ({trend['metric']}): first {first}, last {last}"


def _describe_health(run: RunAudit, protocol: Protocol) -> list[str]:
    with_limits = run["about_the_post"]
    lines = [
        *_describe_spread("KL to the reference", run["reference_kl"], with_limits),
        *_describe_spread("Size of ppo_kl", run["ppo_kl"], with_limits),
        *_describe_spread("Seconds for the actor's update", run["update_seconds"], with_limits),
    ]
    if with_limits and run["update_seconds"]:
        cards = protocol.health.timed_on
        lines.append(f"  The post's time limit is for {cards.name} cards of {cards.memory_gb:g} GB only.")
    if with_limits and run["warmup_ppo_kl"] is not None:
        limit = protocol.health.warmup_ppo_kl
        lines.append(f"Mean size of ppo_kl in the warm-up: {run['warmup_ppo_kl']:.3g} (limit {limit:g}).")
    if run["first_not_finite"] is not None:
        lines.append(f"A loss or a gradient is first not finite at step {run['first_not_finite']}.")
    return lines


def _describe_spread(title: str, spread: MetricSpread | None, with_limits: bool) -> list[str]:
    if spread is None:
        return [f"{title}: not logged."]
    lines = [f"{title} ({spread['metric']}): median {_or_unknown(spread['median'])}, max {_or_unknown(spread['max'])}"]
    if not with_limits:
        return lines
    for limit, step in spread["first_over"].items():
        when = "never" if step is None else f"first at step {step}"
        lines.append(f"  over {limit}: {when}")
    return lines


def _describe_speed(run: RunAudit) -> list[str]:
    speed = _or_unknown(run["tokens_per_second"], ",.0f")
    lines = [f"Tokens a second: {speed}. Peak memory in GB: {_or_unknown(run['peak_memory_gb'])}."]
    ratios = run["baseline"]
    if ratios is None:
        return lines
    speed_ratio = _or_unknown(ratios["tokens_per_second_ratio"])
    if interval := ratios["tokens_per_second_interval"]:
        speed_ratio += f" ({interval[0]:.3g} to {interval[1]:.3g})"
    memory_ratio = _or_unknown(ratios["peak_memory_ratio"])
    lines.append(f"As a ratio to the baseline: tokens a second {speed_ratio}; peak memory {memory_ratio}.")
    for claim in ratios["claims"]:
        if run["about_the_post"] or claim["verdict"] != "not tested":
            lines.append(f"The claim '{claim['id']}': {claim['verdict']}. {claim['reason']}")
    return lines


def _or_unknown(value: float | None, style: str = ".3g") -> str:
    return "unknown" if value is None else format(value, style)
