"""Compares two arms of logs, with each run as one seed. The typed dicts are `audit --versus --json`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean
from typing import TypedDict

from scipy import stats

from klrepro.results.claims.protocol import Protocol, has_fallen
from klrepro.results.statistics import Interval, mean_interval, risk_ratio_interval, smallest_detectable
from klrepro.util.errors import InputError
from klrepro.util.wording import counted, number, percent, points
from klrepro.verl.logs.facts import differences_in_maths
from klrepro.verl.logs.log import SEED_KEY, Log

_MAX_SETTINGS_NAMED = 6
_MAX_STEPS_LISTED = 8


@dataclass(frozen=True)
class NamedLog:
    name: str
    log: Log


@dataclass(frozen=True)
class _TestOfArms:
    """The mean of B minus that of A. Where there is no interval, `note` says why."""

    difference: float
    interval: Interval | None = None
    p: float | None = None
    smallest_detectable: float | None = None
    note: str | None = None


class RunLeftOut(TypedDict):
    """A run that was not validated at the step that is compared."""

    run: str
    last_validated: int | None
    collapsed: bool
    """Whether it had collapsed by the step that is compared. That may be why it was ended."""


class ArmOfLogs(TypedDict):
    """One arm's runs at the step that is compared. Its figures do not count those that are left out."""

    runs: list[str]
    scores: list[float]
    mean: float
    interval: Interval | None
    collapsed: int
    left_out: list[RunLeftOut]


class ArmsAudit(TypedDict):
    """Arm B against arm A. The difference is B minus A, and the ratio is B over A."""

    step: int
    last_step_of_all: int | None
    """The last step after the start at which every run was validated."""
    last_step_of_any: int
    source: str
    a: ArmOfLogs
    b: ArmOfLogs
    paired: bool
    difference: float
    interval: Interval | None
    p: float | None
    smallest_detectable: float | None
    note: str | None
    collapse_ratio_interval: tuple[float, float | None]
    """Its upper end is None if no run of A collapsed."""
    confidence: float


def compare_arms_of_logs(
    a: Sequence[NamedLog], b: Sequence[NamedLog], protocol: Protocol, step: int | None = None
) -> ArmsAudit:
    """Compares all runs at one step, so that a longer run gets no advantage. A run without that step is left out."""
    _check_no_run_is_repeated([*a, *b])
    _check_one_recipe(a)
    _check_one_recipe(b)
    source = _shared_source([run.log for run in (*a, *b)])
    shares = _shares_validated(a, b, source)
    if step is None:
        step = _usual_step(shares)
    elif step not in shares:
        raise InputError(
            f"--step {step} cannot be compared, since it takes a run of each arm that was validated there on {source}. "
            f"These steps can: {_describe_steps(list(shares)) or 'none'}."
        )
    arm_a = _summarise(a, step, source, protocol)
    arm_b = _summarise(b, step, source, protocol)

    a_by_seed = _scores_by_seed(a, step, source)
    b_by_seed = _scores_by_seed(b, step, source)
    a_count = len(arm_a["runs"])
    b_count = len(arm_b["runs"])
    is_paired = len(a_by_seed) == a_count and len(b_by_seed) == b_count and a_by_seed.keys() == b_by_seed.keys()
    if is_paired:
        test = _paired_test(a_by_seed, b_by_seed, protocol)
    else:
        test = _welchs_test(arm_a["scores"], arm_b["scores"], protocol)

    low, high = risk_ratio_interval(arm_b["collapsed"], b_count, arm_a["collapsed"], a_count, protocol.confidence)
    return ArmsAudit(
        step=step,
        last_step_of_all=max((each for each, share in shares.items() if share == 1 and each > 0), default=None),
        last_step_of_any=max(each for run in (*a, *b) for each in run.log.curve(source)),
        source=source,
        a=arm_a,
        b=arm_b,
        paired=is_paired,
        difference=test.difference,
        interval=test.interval,
        p=test.p,
        smallest_detectable=test.smallest_detectable,
        note=test.note,
        collapse_ratio_interval=(low, high if arm_a["collapsed"] else None),
        confidence=protocol.confidence,
    )


def describe_arms(audit: ArmsAudit) -> str:
    test = f"paired by {SEED_KEY}" if audit["paired"] else "Welch's test, since the runs do not share their seeds"
    result = audit["note"] or f"p is {number(audit['p'], '.2g')} ({test})."
    low, high = audit["collapse_ratio_interval"]
    highest = "infinitely many" if high is None else f"{high:.3g}"
    lines = [
        f"At step {audit['step']} on {audit['source']}, with {audit['confidence']:.0%} intervals over runs:",
        f"  A: {_describe_arm(audit['a'])}",
        f"  B: {_describe_arm(audit['b'])}",
        f"B minus A: {points(audit['difference'], audit['interval'])} points. {result}",
        f"B collapses {low:.3g} to {highest} times as often as A.",
        *_describe_what_is_left_out(audit),
    ]
    return "\n".join(lines)


def _describe_arm(arm: ArmOfLogs) -> str:
    runs = counted(len(arm["runs"]), "run")
    return f"{percent(arm['mean'], arm['interval'])} over {runs}, of which {arm['collapsed']} collapsed"


def _describe_what_is_left_out(audit: ArmsAudit) -> list[str]:
    lines = []
    for side, arm in (("A", audit["a"]), ("B", audit["b"])):
        for run in arm["left_out"]:
            last = run["last_validated"]
            validated = "It was never validated." if last is None else f"It was last validated at step {last}."
            collapse = " It had collapsed." if run["collapsed"] else ""
            lines.append(
                f"Left out of {side}, with no score at step {audit['step']}: {run['run']}. {validated}{collapse}"
            )
    if lines and audit["last_step_of_all"] is not None:
        lines.append(f"--step {audit['last_step_of_all']} compares all runs.")
    if audit["last_step_of_any"] > audit["step"]:
        lines.append(
            f"The longest run goes on to step {audit['last_step_of_any']}. No step after {audit['step']} counts."
        )
    return lines


def _describe_steps(steps: Sequence[int]) -> str:
    gaps = {later - earlier for earlier, later in pairwise(steps)}
    if len(steps) > _MAX_STEPS_LISTED and len(gaps) == 1:
        return f"{steps[0]}, {steps[1]}, {steps[2]}, ..., {steps[-1]}"
    return ", ".join(map(str, steps))


def _check_no_run_is_repeated(runs: Sequence[NamedLog]) -> None:
    for first, second in combinations(runs, 2):
        if _are_one_run(first.log, second.log):
            raise InputError(f"{second.name} is the same run as {first.name}, so it is no further seed.")


def _are_one_run(first: Log, second: Log) -> bool:
    """One log may be a later copy of the other, with further steps. Values are compared by repr, for NaN's sake."""
    if repr(first.steps) == repr(second.steps) and repr(first.scores) == repr(second.scores):
        return True
    if first.config != second.config:
        return False
    pairs = []
    for step, source in first.scores.keys() & second.scores.keys():
        if step != 0:  # all seeds share their start, so that says nothing
            pairs.append((first.scores[step, source], second.scores[step, source]))
    for step in first.steps.keys() & second.steps.keys():
        for name in first.steps[step].keys() & second.steps[step].keys():
            pairs.append((first.steps[step][name], second.steps[step][name]))
    return bool(pairs) and all(repr(one) == repr(other) for one, other in pairs)


def _check_one_recipe(arm: Sequence[NamedLog]) -> None:
    for first, second in combinations(arm, 2):
        differences = differences_in_maths(first.log, second.log)
        if not differences:
            continue
        clauses = [
            f"{setting.name} is {setting.first} in {first.name}, and {setting.second} in {second.name}"
            for setting in differences[:_MAX_SETTINGS_NAMED]
        ]
        if len(differences) > _MAX_SETTINGS_NAMED:
            clauses.append(f"and {len(differences) - _MAX_SETTINGS_NAMED} more settings")
        raise InputError(f"An arm's runs may differ only in their seed, but {'; '.join(clauses)}.")


def _shared_source(logs: Sequence[Log]) -> str:
    """The data source that is compared. Of several, GSM8K counts. A run that ended before any score has no say."""
    validated = [log for log in logs if any(step > 0 for step, _ in log.scores)]
    of_each_log = [{source for step, source in log.scores if step > 0} for log in validated]
    sources = sorted(set.intersection(*of_each_log)) if of_each_log else []
    if not sources:
        raise InputError("The logs share no data on which they were validated after the start.")
    compared = sources[0] if len(sources) == 1 else validated[0].gsm8k_source
    if compared is None or compared not in sources:
        raise InputError(f"The logs are validated on several data sets, and none is GSM8K: {', '.join(sources)}.")
    return compared


def _shares_validated(a: Sequence[NamedLog], b: Sequence[NamedLog], source: str) -> dict[int, float]:
    """For each step that both arms have, the share of runs that were validated at it, in the arm where that is less."""
    in_a = Counter(step for run in a for step in run.log.curve(source))
    in_b = Counter(step for run in b for step in run.log.curve(source))
    return {step: min(in_a[step] / len(a), in_b[step] / len(b)) for step in sorted(in_a.keys() & in_b.keys())}


def _usual_step(shares: Mapping[int, float]) -> int:
    """The last step at which half of each arm was validated, or as much of each as at any step.

    So neither a few short runs nor a few long ones decide it.
    """
    after_the_start = {step: share for step, share in shares.items() if step > 0}
    if not after_the_start:
        raise InputError("The arms share no step after the start at which both were validated.")
    enough = min(0.5, max(after_the_start.values()))
    return max(step for step, share in after_the_start.items() if share >= enough)


def _summarise(arm: Sequence[NamedLog], step: int, source: str, protocol: Protocol) -> ArmOfLogs:
    names = []
    scores = []
    collapsed = 0
    left_out = []
    for run in arm:
        curve = run.log.curve(source)
        has_collapsed = has_fallen([score for each, score in curve.items() if each <= step], protocol.collapse_rule)
        if step not in curve:
            left_out.append(RunLeftOut(run=run.name, last_validated=max(curve, default=None), collapsed=has_collapsed))
            continue
        names.append(run.name)
        scores.append(curve[step])
        if has_collapsed:
            collapsed += 1
    return ArmOfLogs(
        runs=names,
        scores=scores,
        mean=fmean(scores),
        interval=mean_interval(scores, protocol.confidence),
        collapsed=collapsed,
        left_out=left_out,
    )


def _scores_by_seed(arm: Sequence[NamedLog], step: int, source: str) -> dict[int, float]:
    """There are fewer of these than runs if a run states no seed, or if two state the same."""
    return {
        run.log.seed: run.log.scores[step, source]
        for run in arm
        if run.log.seed is not None and (step, source) in run.log.scores
    }


def _paired_test(a: dict[int, float], b: dict[int, float], protocol: Protocol) -> _TestOfArms:
    from klrepro.results.analysis.comparisons import compare_seeds  # slow to import, and one log needs none of it

    comparison = compare_seeds("a", "b", "strict", a, b, protocol)
    smallest = None
    if comparison.p is not None:
        smallest = smallest_detectable(comparison.differences, protocol.confidence, protocol.power)
    return _TestOfArms(comparison.difference, comparison.interval, comparison.p, smallest, comparison.note)


def _welchs_test(a: list[float], b: list[float], protocol: Protocol) -> _TestOfArms:
    difference = fmean(b) - fmean(a)
    if len(a) < 2 or len(b) < 2:
        return _TestOfArms(difference, note="One run gives no interval between arms.")
    if len(set(a)) == 1 and len(set(b)) == 1:
        return _TestOfArms(difference, note="Every run of an arm has the same score, so the spread is unknown.")
    test = stats.ttest_ind(b, a, equal_var=False)
    low, high = test.confidence_interval(protocol.confidence)
    return _TestOfArms(difference, interval=(float(low), float(high)), p=float(test.pvalue))
