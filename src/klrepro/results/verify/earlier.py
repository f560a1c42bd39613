"""Recomputes the statistics, keys and tables of earlier report versions, in which releases have stored results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, combinations
from statistics import fmean
from typing import NamedTuple

from klrepro.record.scores import SCORES, Score
from klrepro.results.analysis.arms import ArmResult, Gain, Gains, changes_by_problem, fixed_and_broken
from klrepro.results.analysis.comparisons import Comparison, compare_seeds, strictest_confidence, with_holm
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import StudySummary, Summary
from klrepro.results.report.escaping import latex_table
from klrepro.results.report.parts import Table
from klrepro.results.report.results import Results
from klrepro.results.report.tables import make_table
from klrepro.results.statistics import gain_interval, mean_interval, smallest_detectable
from klrepro.spec.schedules import is_near_target
from klrepro.util.files import JsonObject
from klrepro.util.wording import percent, points

EARLIER_VERSIONS = (1, 2)
"""The versions with other statistics, and without a checksum of their prose."""
_FIRST_VERSION_WITH_TODAYS_DEFINITIONS = 5  # of the format part, and of a KL that has settled
_FIRST_VERSION_TO_HIDE_TEST = 4  # before it, a summary held the test scores even where the report hid them
_KEYS_ADDED_IN_VERSION = {
    2: ("mean_reward", "mean_reference_kl", "caveats", "groups_without_signal", "sampled", "transfer"),
    3: (
        "equal_samples",
        "kl_pull",
        "collapse_by_rule",
        "estimates",
        "problems",
        "grader",
        "grader_version",
        "choice",
        "hides_test",
        "run_id",
        "counted_as",
        "planned_epochs",
        "alerts",
        "stage_seconds",
        "mid_epoch",
        "dev_mid_epoch",
    ),
    4: ("against_baseline",),
    5: ("finding",),
}
_QUOTING_HEADERS = ("Setting | The post", "Model | Algorithm", "Model | What", "What | Score")


class _CurvePoint(NamedTuple):
    samples: int
    strict: float


def results_as_of(version: int, study: Study, reference: Summary | None) -> Results:
    """Gives a study's results as a report version computed them."""
    if version in EARLIER_VERSIONS:
        study = _with_earlier_statistics(study, version)
    if version >= _FIRST_VERSION_WITH_TODAYS_DEFINITIONS:
        return Results.of(study, reference)
    arms = {name: replace(arm, gain=_with_earlier_format_part(arm.gain)) for name, arm in study.arms.items()}
    results = Results.of(replace(study, arms=arms), reference)
    runs = [replace(run, gain=_with_earlier_format_part(run.gain)) if run.gain else run for run in results.summary.runs]
    return replace(results, summary=replace(results.summary, runs=runs))


def table_as_of(version: int, name: str, results: Results) -> Table:
    """Gives a table that the summary lists by name, as a report version from 3 on had it."""
    if name == "settling" and version < _FIRST_VERSION_WITH_TODAYS_DEFINITIONS:
        return _settling_by_the_mean(results)
    return make_table(name, results)


def summary_as_of(version: int, summary: StudySummary) -> Summary:
    """Gives summary.json with the keys that a report version had."""
    current = summary.as_object() if version >= _FIRST_VERSION_TO_HIDE_TEST else summary.as_whole_object()
    later_keys: set[str] = set()
    for added_in, keys in _KEYS_ADDED_IN_VERSION.items():
        if added_in > version:
            later_keys.update(keys)

    def without_later_keys(item: JsonObject) -> JsonObject:
        return {key: value for key, value in item.items() if key not in later_keys}

    earlier = without_later_keys(current)
    for key in ("runs", "claims", "reevaluations"):
        earlier[key] = [without_later_keys(item) for item in current[key]]
    return earlier | {"report_version": version}


def earlier_tables(header: Sequence[str], results: Results) -> list[Table] | None:
    """Gives the tables that have this header, in order. None is for one that only quotes, as of published runs."""
    joined = " | ".join(header)
    if joined.startswith(_QUOTING_HEADERS):
        return None
    for start, makers in _TABLES.items():
        if joined.startswith(start):
            return [make(results) for make in makers]
    return []


def first_latex(results: Results) -> str:
    """Gives tables/main.tex as report version 1 had it."""
    return latex_table(_columns("accuracy", range(6), results))


def _with_earlier_statistics(study: Study, version: int) -> Study:
    """Gives the study as one of EARLIER_VERSIONS computed it.

    Gains added the seeds' interval to one run's, and arms were compared by a t test over seeds.
    """
    arms = {name: _with_earlier_gains(arm, study) for name, arm in study.arms.items()}
    comparisons = []
    for score in SCORES:
        comparisons += _compare(study, score, version)
    return replace(study, arms=arms, comparisons=comparisons)


def _with_earlier_format_part(gain: Gains) -> Gains:
    return replace(gain, format_part=gain.strict.difference - gain.lenient.difference)


def _settling_by_the_mean(results: Results) -> Table:
    rows = []
    for arm, row in zip(results.settling, make_table("settling", results).rows, strict=True):
        settled = sum(is_near_target(run.kl, arm.target) for run in arm.runs)
        rows.append([*row[:4], f"{settled} of {len(arm.runs)}"])
    return Table([], rows)


def _with_earlier_gains(arm: ArmResult, study: Study) -> ArmResult:
    pairs = [(run.test[0], run.test[-1]) for run in study.ended[arm.arm]]

    def earlier_gain(score: Score) -> Gain:
        changes = changes_by_problem(pairs, score)
        fixed, broken = fixed_and_broken(changes)
        interval = gain_interval(fixed, broken, changes.shape[1], study.protocol.confidence)
        return replace(getattr(arm.gain, score), interval=interval)

    return replace(arm, gain=replace(arm.gain, strict=earlier_gain("strict"), lenient=earlier_gain("lenient")))


def _compare(study: Study, score: Score, version: int) -> list[Comparison]:
    protocol = study.protocol
    finals = {}
    for arm, runs in study.ended.items():
        finals[arm] = {run.manifest.seed: run.test[-1].share(score) for run in runs}
    pairs = [(a, b) for a, b in combinations(finals, 2) if finals[a].keys() & finals[b].keys()]
    family = []
    for a, b in pairs:
        comparison = compare_seeds(a, b, score, finals[a], finals[b], protocol)
        if comparison.p is not None:
            confidence = protocol.confidence if version == 1 else strictest_confidence(protocol, len(pairs))
            detectable = smallest_detectable(comparison.differences, confidence, protocol.power)
            comparison = replace(comparison, smallest_detectable=detectable)
        family.append(comparison)
    return with_holm(family)


def _columns(name: str, columns: Sequence[int], results: Results) -> Table:
    table = make_table(name, results)

    def pick(row: Sequence[str]) -> list[str]:
        return [row[column] for column in columns]

    return Table(pick(table.header), [pick(row) for row in table.rows])


def _what_ran(results: Results) -> Table:
    """Makes the table with every split, only the keys of changed settings, and no row for the scorer."""
    table = make_table("what_ran", results)
    first = results.study.first
    model, _, seeds, length, hardware, _, _, *not_run = table.rows
    problems = f"{first.dataset.name}: " + ", ".join(f"{size:,} {split}" for split, size in first.problems.items())
    changes = "; ".join(dict.fromkeys(", ".join(run.manifest.changes) for run in results.study.runs))
    return replace(table, rows=[model, ["", problems], seeds, length, hardware, ["", changes], *not_run])


def _runs_with_the_guard(results: Results) -> Table:
    guard = [[str(run.training.rollbacks), f"{run.training.final_lr:g}"] for run in results.summary.runs]
    guard += [["-", "-"] for _ in results.summary.not_started]
    rows = make_table("runs", results).rows
    return Table([], [[*row[:8], *cells] for row, cells in zip(rows, guard, strict=True)])


def _at_about_equal_samples(results: Results) -> Table:
    """Takes each run at its first evaluation after as many samples as the cheapest run drew."""
    ended = results.study.ended
    budget = min(run.training.costs[-1].samples for run in chain.from_iterable(ended.values()))
    first_arm, *_ = ended
    first_scores = {run.manifest.seed: _on_reaching(budget, run).strict for run in ended[first_arm]}
    rows = []
    for arm, runs in ended.items():
        reached = {run.manifest.seed: _on_reaching(budget, run) for run in runs}
        leads = [point.strict - first_scores[seed] for seed, point in reached.items() if seed in first_scores]
        lead = "-"
        if leads and arm != first_arm:
            lead = points(fmean(leads), mean_interval(leads, results.summary.confidence))
        samples = fmean(point.samples for point in reached.values())
        strict = fmean(point.strict for point in reached.values())
        rows.append([arm, f"{samples:,.0f}", percent(strict), lead])
    return Table([], rows)


def _on_reaching(samples: int, run: RunResult) -> _CurvePoint:
    epochs = [epoch for epoch, cost in enumerate(run.training.costs) if cost.samples >= samples]
    return _CurvePoint(run.training.costs[epochs[0]].samples, run.test[epochs[0]].share("strict"))


def _named(*names: str) -> list[Callable[[Results], Table]]:
    return [partial(make_table, name) for name in names]


# Those reports name no table, so each is known by how its header begins.
_TABLES: dict[str, list[Callable[[Results], Table]]] = {
    "What | Value": [_what_ran, *_named("provenance")],
    "Claim | Verdict": _named("verdicts"),
    "Arm | Seeds": [partial(_columns, "accuracy", range(6))],
    "Arm | Epoch": _named("end_of_stable_phase"),
    "Arm | Here": _named("reference"),
    "Arm | Strict gain": _named("gains"),
    "Arm | Reward": _named("rewards"),
    "Examples | Strict": _named("baseline"),
    "Worked examples": _named("start"),
    "Arms | Score": _named("comparisons"),
    "Arm | Seed | Status | Epoch | Strict | Lenient | Strict gain | p | Rollbacks": [_runs_with_the_guard],
    "Arm | Seed | Status": _named("runs"),
    "Arm | Seed | Engine": _named("reevaluations"),
    "Arm | Seed | Rollbacks": _named("stability"),
    "Learning rate": _named("collapse"),
    "Arm | Mean reward": _named("kl"),
    "Arm | Controller saturated | Alerts": [partial(_columns, "kl", (0, 3, 4, 5, 6))],
    "Arm | Controller saturated": _named("kl_target"),
    "Arm | GPUs idle": _named("overlap"),
    "Arm | Tokens a second": _named("throughput"),
    "Arm | Groups without signal": _named("groups"),
    "Arm | Step": _named("time"),
    "Arm | KL": _named("kl_pull"),
    "Arm | Samples drawn": [_at_about_equal_samples],
    "Model | pass@1": _named("sampled_strict", "sampled_lenient"),
    "Model | Strict": _named("transfer"),
}
