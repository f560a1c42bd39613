"""A study's records, read and scored."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from klrepro.analysis.intervals import accuracy_interval
from klrepro.errors import InputError, KlreproError
from klrepro.record.manifest import Manifest
from klrepro.record.store import METRICS, RunRecord, find_records
from klrepro.scoring.lenient import lenient_score
from klrepro.scoring.strict import strict_score

_ARM_ORDER = {"kl_ppo": 0, "no_kl": 1, "grpo": 2}


@dataclass(frozen=True)
class EpochScore:
    epoch: int
    n: int
    strict: float
    lenient: float
    truncated: float


@dataclass(frozen=True)
class RunResult:
    manifest: Manifest
    epochs: list[EpochScore]
    """On the test split."""
    metrics: list[dict[str, Any]]


@dataclass(frozen=True)
class ArmEpoch:
    epoch: int
    strict: float
    strict_interval: tuple[float, float]
    lenient: float
    lenient_interval: tuple[float, float]


@dataclass(frozen=True)
class ArmResult:
    """Means over the arm's complete runs."""

    arm: str
    seeds: list[int]
    epochs: list[ArmEpoch]


def read_runs(study_folder: Path) -> list[RunResult]:
    runs = [_read_run(record) for record in find_records(study_folder)]
    if not runs:
        raise InputError(f"{study_folder} holds no run records.")
    return sorted(runs, key=lambda run: _place(run.manifest))


def representative(runs: list[RunResult]) -> Manifest:
    """Finished runs share their model and problems. An unfinished one may be left from other settings."""
    return min((run.manifest for run in runs), key=lambda manifest: manifest.status == "unfinished")


def average_arms(runs: list[RunResult], confidence: float) -> list[ArmResult]:
    by_arm = defaultdict(list)
    for run in runs:
        if run.manifest.status == "complete":
            by_arm[run.manifest.arm].append(run)
    return [
        ArmResult(
            arm,
            [run.manifest.seed for run in seeds],
            [_average(scores, confidence) for scores in zip(*(run.epochs for run in seeds), strict=True)],
        )
        for arm, seeds in by_arm.items()
    ]


def _place(manifest: Manifest) -> tuple[int, str, int]:
    return _ARM_ORDER.get(manifest.arm, len(_ARM_ORDER)), manifest.arm, manifest.seed


def _average(scores: tuple[EpochScore, ...], confidence: float) -> ArmEpoch:
    strict, lenient = [score.strict for score in scores], [score.lenient for score in scores]
    return ArmEpoch(
        epoch=scores[0].epoch,
        strict=fmean(strict),
        strict_interval=accuracy_interval(strict, scores[0].n, confidence),
        lenient=fmean(lenient),
        lenient_interval=accuracy_interval(lenient, scores[0].n, confidence),
    )


def _read_run(record: RunRecord) -> RunResult:
    manifest, present = record.read_manifest(), record.checksums()
    for name, checksum in manifest.files.items():
        if present.get(name) != checksum:
            raise KlreproError(f"{record.folder / name} is missing, or has changed since its run ended.")
    evaluated = [epoch for epoch in range(manifest.epochs + 1) if record.answers_file("test", epoch).exists()]
    return RunResult(manifest, [_score(record, epoch) for epoch in evaluated], record.read_lines(METRICS))


def _score(record: RunRecord, epoch: int) -> EpochScore:
    answers = record.read_answers("test", epoch)
    return EpochScore(
        epoch=epoch,
        n=len(answers),
        strict=fmean(strict_score(answer.output, answer.gold) for answer in answers),
        lenient=fmean(lenient_score(answer.output, answer.gold) for answer in answers),
        truncated=fmean(answer.finish_reason == "length" for answer in answers),
    )
