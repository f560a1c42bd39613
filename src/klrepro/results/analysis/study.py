"""Everything that is computed from a study's folder, short of the verdicts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from klrepro.record.evaluations import SAMPLED
from klrepro.record.manifest import Manifest
from klrepro.record.scores import scorer_version_of
from klrepro.record.study_folder import hides_test, read_planned_runs
from klrepro.results.analysis.arms import ArmResult, average_arm, group_by_arm
from klrepro.results.analysis.collapse import CollapseRisk, collapse_risks
from klrepro.results.analysis.comparisons import Comparison, compare_arms
from klrepro.results.analysis.curves import CurvePoint, curve_of
from klrepro.results.analysis.finding import AuthorsFinding, read_finding
from klrepro.results.analysis.outside import (
    AgainstBaseline,
    Baseline,
    Reevaluation,
    read_baseline,
    read_further,
    read_reevaluations,
)
from klrepro.results.analysis.rescoring import RescoredEpochs, rescore
from klrepro.results.analysis.runs import RunResult, read_runs
from klrepro.results.claims.protocol import Protocol, find_protocol, load_protocol
from klrepro.spec.tasks import TRANSFER_TASKS


@dataclass(frozen=True)
class Study:
    protocol: Protocol
    """The protocol of the run that began first."""
    later_protocols: list[Protocol]
    """The protocols of runs that were added under another one."""
    scorer_version: int
    hides_test: bool
    runs: list[RunResult]
    not_started: list[tuple[str, int]]
    """The arm and the seed of each planned run that has no record."""
    not_run: dict[str, str]
    """A sweep's arms that the machine could not run, and why."""
    ended: dict[str, list[RunResult]]
    """The runs that have ended, by arm."""
    arms: dict[str, ArmResult]
    comparisons: list[Comparison]
    collapse: list[CollapseRisk]
    baseline: Baseline | None
    against_baseline: list[AgainstBaseline]
    reevaluations: list[Reevaluation]
    sampled: list[dict[str, Any]]
    transfer: list[dict[str, Any]]
    transfer_task: str
    finding: AuthorsFinding | None

    @property
    def first(self) -> Manifest:
        """The manifest that stands for what all runs share.

        A run that has made a step is preferred, since a failed start may have other settings.
        """
        return _begun_runs(self.runs)[0].manifest

    @property
    def trains(self) -> bool:
        return self.first.steps > 0

    @cached_property
    def curves(self) -> dict[str, list[CurvePoint]]:
        return {arm: curve_of(runs, self.protocol.confidence) for arm, runs in self.ended.items()}

    @cached_property
    def rescored(self) -> RescoredEpochs:
        return {} if self.hides_test else rescore(self.runs, self.scorer_version)

    @cached_property
    def protocol_changed(self) -> bool:
        """Whether a run was made under a protocol that is neither released nor today's."""
        hashes = {run.manifest.protocol_hash for run in self.runs}
        return any(find_protocol(hash) is None for hash in hashes)


def analyse(folder: Path) -> Study:
    planned = read_planned_runs(folder)
    runs = read_runs(folder, planned)
    protocol, *later_protocols = _protocols_of(runs)
    ended = group_by_arm(runs)
    present = {(run.manifest.arm, run.manifest.seed) for run in runs}
    transfers = {task: read_further(task, folder, runs, protocol.confidence) for task in TRANSFER_TASKS}
    transfer_task = max(transfers, key=lambda task: len(transfers[task]))
    baseline, against_baseline = read_baseline(folder, runs, protocol.confidence)
    return Study(
        protocol=protocol,
        later_protocols=later_protocols,
        scorer_version=scorer_version_of(folder),
        hides_test=hides_test(folder, (run.manifest.recipe for run in runs)),
        runs=runs,
        not_started=[run for run in planned.runs if run not in present],
        not_run=planned.not_run,
        ended=ended,
        arms={arm: average_arm(seeds, protocol.confidence) for arm, seeds in ended.items()},
        comparisons=compare_arms(ended, protocol),
        collapse=collapse_risks(ended, protocol),
        baseline=baseline,
        against_baseline=against_baseline,
        reevaluations=read_reevaluations(folder, runs),
        sampled=read_further(SAMPLED, folder, runs, protocol.confidence),
        transfer=transfers[transfer_task],
        transfer_task=transfer_task,
        finding=read_finding(folder, runs),
    )


def _begun_runs(runs: list[RunResult]) -> list[RunResult]:
    """Keeps the runs that have made a step, or all if none has."""
    return [run for run in runs if run.has_made_a_step] or runs


def _protocols_of(runs: list[RunResult]) -> list[Protocol]:
    """Lists the runs' protocols, the first used first. A run without a step starts afresh, under that day's."""
    begun = sorted(_begun_runs(runs), key=lambda run: run.manifest.started)
    hashes = dict.fromkeys(run.manifest.protocol_hash for run in begun)
    known = [protocol for protocol in map(find_protocol, hashes) if protocol]
    return known or [load_protocol()]
