"""Builds summary.json, which has every number of a study's report, from the records alone.

The fields of the dataclasses here, and of those that they hold, are its keys in their order.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from klrepro.record import FORMAT
from klrepro.record.events import AlertEvent
from klrepro.record.history import Step
from klrepro.record.scores import Scored
from klrepro.record.study_folder import SUMMARY
from klrepro.results.analysis.arms import ArmResult, Gains, gains
from klrepro.results.analysis.collapse import CollapseByRule, CollapseRisk, collapse_by_rule
from klrepro.results.analysis.comparisons import Comparison, EqualSamples, compare_at_equal_samples
from klrepro.results.analysis.finding import AuthorsFinding
from klrepro.results.analysis.kl import KlPull, kl_pulls
from klrepro.results.analysis.outside import AgainstBaseline, Baseline, Reevaluation
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.training import Training
from klrepro.results.analysis.verdicts import Claim, judge_claims
from klrepro.results.claims.protocol import Protocol
from klrepro.results.statistics import Interval, accuracy_interval
from klrepro.util.errors import InputError
from klrepro.util.files import JsonObject, read_json
from klrepro.util.paths import REFERENCE_RESULTS, study_folder
from klrepro.verl.config.translate import Settings
from klrepro.verl.metrics import TIMED_STAGES, timer

# Raise this when the same records would give other numbers, keys or tables. Wording needs no new version.
REPORT_VERSION = 5

_LISTS_FROM_TEST = (
    "arms",
    "comparisons",
    "equal_samples",
    "collapse_by_rule",
    "against_baseline",
    "reevaluations",
    "sampled",
    "transfer",
    "claims",
)

Summary = JsonObject
"""A StudySummary as summary.json has it."""


@dataclass(frozen=True)
class Candidate:
    """An arm's final scores on dev."""

    arm: str
    cell_of: str | None
    cell: Settings
    """The arm's values in a grid. It is empty outside one."""
    strict: float
    strict_interval: Interval
    lenient: float


@dataclass(frozen=True)
class Choice:
    """Which arm does best on dev."""

    candidates: list[Candidate]
    best: list[str]
    """The arms with the highest strict score. Of several that tie, the first is chosen."""
    is_final: bool
    """Whether every planned run has ended."""

    @property
    def keys(self) -> list[str]:
        """The settings that the grid varies."""
        varied: Settings = {}
        for candidate in self.candidates:
            varied |= candidate.cell
        return list(varied)


@dataclass(frozen=True)
class Shares:
    n: int
    strict: float
    lenient: float
    format_rate: float
    truncated: float

    @classmethod
    def of(cls, scored: Scored) -> "Shares":
        return cls(
            n=len(scored.strict),
            strict=scored.share("strict"),
            lenient=scored.share("lenient"),
            format_rate=scored.formatted,
            truncated=scored.truncated,
        )


@dataclass(frozen=True)
class Alert:
    step: int
    name: str
    limit: float | None


@dataclass(frozen=True)
class RunSummary:
    arm: str
    seed: int
    run_id: str
    counted_as: str
    """The arm, or after a fallback to GRPO a name of its own."""
    status: str
    collapsed: bool
    planned_epochs: int
    epochs: list[Shares]
    """The scores on test, from epoch 0."""
    dev_epochs: list[Shares]
    mid_epoch: dict[int, Shares]
    """The scores on test of the evaluations that eval_every added, by step."""
    dev_mid_epoch: dict[int, Shares]
    gain: Gains | None
    skipped_each_epoch: int
    training: Training
    alerts: list[Alert]
    stage_seconds: dict[str, float]
    """The mean seconds that each stage took in a step."""

    def as_object(self) -> JsonObject:
        """Gives the run as summary.json has it: training's figures beside the others, and each cost with its epoch."""
        run = asdict(self)
        run |= run.pop("training")
        costs = run.pop("costs")
        run["epochs"] = [{"epoch": epoch} | shares | costs[epoch] for epoch, shares in enumerate(run["epochs"])]
        run["dev_epochs"] = [{"epoch": epoch} | shares for epoch, shares in enumerate(run["dev_epochs"])]
        for key in ("mid_epoch", "dev_mid_epoch"):
            run[key] = [{"step": step} | shares for step, shares in run[key].items()]
        return run


@dataclass(frozen=True)
class StudySummary:
    study: str
    base: str | None
    model: str
    dataset: str
    dataset_revision: str
    scorer_version: int
    grader: str
    grader_version: int | str
    confidence: float
    protocol_changed: bool
    runs: list[RunSummary]
    not_started: list[tuple[str, int]]
    not_run: dict[str, str]
    arms: list[ArmResult]
    choice: Choice
    hides_test: bool
    comparisons: list[Comparison]
    equal_samples: list[EqualSamples]
    kl_pull: list[KlPull]
    collapse: list[CollapseRisk]
    collapse_by_rule: list[CollapseByRule]
    baseline: Baseline | None
    against_baseline: list[AgainstBaseline]
    reevaluations: list[Reevaluation]
    sampled: list[dict[str, Any]]
    transfer: list[dict[str, Any]]
    claims: list[Claim]
    finding: AuthorsFinding | None
    reference: Summary | None
    """The arms of the committed result, as its own summary has them."""

    def arm(self, name: str) -> ArmResult:
        return {arm.arm: arm for arm in self.arms}[name]

    def ended_runs(self, arm: str) -> list[RunSummary]:
        return [run for run in self.runs if run.counted_as == arm and run.seed in self.arm(arm).seeds]

    def as_object(self) -> Summary:
        """Gives summary.json. Under running.hide_test, whatever follows from the test problems is empty."""
        summary = self.as_whole_object()
        if self.hides_test:
            summary |= {key: [] for key in _LISTS_FROM_TEST}
            summary |= {"baseline": None, "reference": None}
            summary["runs"] = [run | {"epochs": [], "mid_epoch": [], "gain": None} for run in summary["runs"]]
        return summary

    def as_whole_object(self) -> Summary:
        """Gives summary.json with its test scores, even if the study hides them."""
        summary = {"format": FORMAT, "report_version": REPORT_VERSION} | asdict(replace(self, runs=[]))
        summary["runs"] = [run.as_object() for run in self.runs]
        summary["not_started"] = [{"arm": arm, "seed": seed} for arm, seed in self.not_started]
        if not any(run.gain for run in self.runs):
            summary["arms"] = [asdict(arm) | {"gain": None} for arm in self.arms]
        return json.loads(json.dumps(summary))  # as it reads back, with lists for tuples


def summarise(study: Study, reference: Summary | None) -> Summary:
    return build_summary(study, reference).as_object()


def build_summary(study: Study, reference: Summary | None) -> StudySummary:
    first = study.first
    protocol = study.protocol
    trained = study.ended if study.trains else {}
    return StudySummary(
        study=first.study,
        base=first.base,
        model=first.model.name,
        dataset=first.dataset.name,
        dataset_revision=first.dataset.revision,
        scorer_version=study.scorer_version,
        grader=first.grader.name if first.grader else "number",
        grader_version=first.grader.version if first.grader else study.scorer_version,
        confidence=protocol.confidence,
        protocol_changed=study.protocol_changed,
        runs=[_summarise_run(run, protocol) for run in study.runs],
        not_started=study.not_started,
        not_run=study.not_run,
        arms=list(study.arms.values()),
        choice=_choose_on_dev(study),
        hides_test=study.hides_test,
        comparisons=study.comparisons,
        equal_samples=compare_at_equal_samples(trained, protocol),
        kl_pull=kl_pulls(trained, protocol),
        collapse=study.collapse,
        collapse_by_rule=collapse_by_rule(study.collapse, study.ended, protocol),
        baseline=study.baseline,
        against_baseline=study.against_baseline,
        reevaluations=study.reevaluations,
        sampled=study.sampled,
        transfer=study.transfer,
        claims=judge_claims(study),
        finding=study.finding,
        reference=reference,
    )


def find_reference(study: Study, folder: Path) -> Summary | None:
    """Finds the arms of the committed result for the same study, model and problems, unless these runs are it."""
    first = study.first
    path = REFERENCE_RESULTS / study_folder(first.study, first.base) / SUMMARY
    if not path.exists() or path.parent.resolve() == folder.resolve():
        return None
    committed = read_json(path)
    if committed.get("model") != first.model.name or committed.get("dataset_revision") != first.dataset.revision:
        return None
    if not (isinstance(committed.get("arms"), list) and isinstance(committed.get("runs"), list)):
        raise InputError(f"{path} is damaged: it lacks its arms or its runs.")
    committed_ids = {run.get("run_id") for run in committed["runs"]}
    if any(run.manifest.run_id in committed_ids for run in study.runs):
        return None
    return {"arms": [{"arm": arm["arm"], "seeds": arm["seeds"], "epochs": arm["epochs"]} for arm in committed["arms"]]}


def _summarise_run(run: RunResult, protocol: Protocol) -> RunSummary:
    manifest = run.manifest
    return RunSummary(
        arm=manifest.arm,
        seed=manifest.seed,
        run_id=manifest.run_id,
        counted_as=run.arm,
        status=manifest.status,
        collapsed=run.has_collapsed(protocol.collapse_rule),
        planned_epochs=manifest.epochs,
        epochs=list(map(Shares.of, run.test)),
        dev_epochs=list(map(Shares.of, run.dev)),
        mid_epoch={evaluation.step: Shares.of(evaluation.test) for evaluation in run.mid_epoch},
        dev_mid_epoch={evaluation.step: Shares.of(evaluation.dev) for evaluation in run.mid_epoch},
        gain=gains([run], protocol.confidence) if run.test and manifest.steps else None,
        skipped_each_epoch=manifest.skipped_each_epoch,
        training=run.training,
        alerts=[Alert(alert.step, alert.name, alert.limit) for alert in run.history.of(AlertEvent)],
        stage_seconds=_stage_seconds(run.steps),
    )


def _stage_seconds(steps: Sequence[Step]) -> dict[str, float]:
    """Gives the mean over all steps, counting 0 for one that lacks a stage."""
    if not steps:
        return dict.fromkeys(TIMED_STAGES, 0.0)
    return {stage: fmean(step.metrics.get(timer(stage), 0) for step in steps) for stage in TIMED_STAGES}


def _choose_on_dev(study: Study) -> Choice:
    candidates = [_candidate(arm, runs, study.protocol.confidence) for arm, runs in study.ended.items()]
    top = max((candidate.strict for candidate in candidates), default=0.0)
    return Choice(
        candidates=candidates,
        best=[candidate.arm for candidate in candidates if candidate.strict > top - 1e-12],
        is_final=not study.not_started and all(run.has_ended for run in study.runs),
    )


def _candidate(arm: str, runs: Sequence[RunResult], confidence: float) -> Candidate:
    finals = [run.dev[-1] for run in runs]
    strict = [scored.share("strict") for scored in finals]
    notes = runs[0].manifest.report
    return Candidate(
        arm=arm,
        cell_of=notes.cell_of,
        cell=notes.cell,
        strict=fmean(strict),
        strict_interval=accuracy_interval(strict, len(finals[0].strict), confidence),
        lenient=fmean(scored.share("lenient") for scored in finals),
    )
