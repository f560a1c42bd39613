"""Everything that is computed from a study's folder, short of the verdicts."""

from dataclasses import dataclass
from pathlib import Path

from klrepro.analysis.arms import ArmResult, average_arm, group_by_arm
from klrepro.analysis.collapse import CollapseRisk, collapse_risks
from klrepro.analysis.comparisons import Comparison, compare_arms
from klrepro.analysis.outside import Baseline, Reevaluation, read_baseline, read_reevaluations
from klrepro.analysis.protocol import Protocol, load_protocol, protocol_hash
from klrepro.analysis.results import RunResult, read_runs
from klrepro.record.manifest import Manifest
from klrepro.record.roster import read_roster


@dataclass(frozen=True)
class Study:
    protocol: Protocol
    runs: list[RunResult]
    not_started: list[tuple[str, int]]
    not_run: dict[str, str]
    ended: dict[str, list[RunResult]]
    """By arm; likewise `arms`."""
    arms: dict[str, ArmResult]
    comparisons: list[Comparison]
    collapse: list[CollapseRisk]
    baseline: Baseline | None
    reevaluations: list[Reevaluation]

    @property
    def first(self) -> Manifest:
        """For what all runs share. One without a step may be left from other settings."""
        return min(self.runs, key=lambda run: not run.lines).manifest

    @property
    def protocol_changed(self) -> bool:
        now = protocol_hash()
        return any(run.manifest.protocol_hash != now for run in self.runs)


def analyse(folder: Path) -> Study:
    protocol, roster = load_protocol(), read_roster(folder)
    runs = read_runs(folder, roster)
    ended, present = group_by_arm(runs), {(run.manifest.arm, run.manifest.seed) for run in runs}
    return Study(
        protocol=protocol,
        runs=runs,
        not_started=[run for run in roster.runs if run not in present],
        not_run=roster.not_run,
        ended=ended,
        arms={arm: average_arm(seeds, protocol.confidence) for arm, seeds in ended.items()},
        comparisons=compare_arms(ended, protocol),
        collapse=collapse_risks(ended, protocol),
        baseline=read_baseline(folder, runs, protocol.confidence),
        reevaluations=read_reevaluations(folder, runs),
    )
