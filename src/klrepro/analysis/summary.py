"""summary.json: a study's scores and verdicts, computed from its records alone."""

from dataclasses import asdict
from typing import Any

from klrepro.analysis.protocol import Protocol
from klrepro.analysis.results import RunResult, average_arms, representative
from klrepro.analysis.verdicts import judge_claims
from klrepro.record import FORMAT
from klrepro.scoring import SCORER_VERSION


def summarise(runs: list[RunResult], protocol: Protocol) -> dict[str, Any]:
    first = representative(runs)
    return {
        "format": FORMAT,
        "study": first.study,
        "model": first.model.name,
        "dataset": first.dataset.name,
        "scorer_version": SCORER_VERSION,
        "confidence": protocol.confidence,
        "runs": [
            {
                "arm": run.manifest.arm,
                "seed": run.manifest.seed,
                "status": run.manifest.status,
                "epochs": [asdict(score) for score in run.epochs],
            }
            for run in runs
        ],
        "arms": [asdict(arm) for arm in average_arms(runs, protocol.confidence)],
        "claims": [asdict(claim) for claim in judge_claims(runs, protocol)],
    }
