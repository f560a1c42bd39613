"""One run's numbers in the summary."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from klrepro.analysis.arms import Gains, gains
from klrepro.analysis.results import RunResult
from klrepro.analysis.training import Training
from klrepro.protocol.rules import Protocol
from klrepro.record.scores import Scored

TIMED_STAGES = (
    *("step", "gen", "old_log_prob", "ref", "values"),
    *("update_critic", "update_actor", "update_weights", "save_checkpoint"),
)
"""As verl names its timers."""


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
            len(scored.strict), scored.share("strict"), scored.share("lenient"), scored.formatted, scored.truncated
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
    """On test, from epoch 0; likewise on dev."""
    dev_epochs: list[Shares]
    mid_epoch: dict[int, Shares]
    """By step, for eval_every; likewise on dev."""
    dev_mid_epoch: dict[int, Shares]
    gain: Gains | None
    skipped_each_epoch: int
    training: Training
    alerts: list[Alert]
    stage_seconds: dict[str, float]
    """The mean of a step."""

    def as_object(self) -> dict[str, Any]:
        """As summary.json has it: the figures of training stand beside the others, and each cost with its epoch."""
        found = asdict(self)
        found |= found.pop("training")
        costs = found.pop("costs")
        found["epochs"] = [{"epoch": epoch} | shares | costs[epoch] for epoch, shares in enumerate(found["epochs"])]
        found["dev_epochs"] = [{"epoch": epoch} | shares for epoch, shares in enumerate(found["dev_epochs"])]
        for key in ("mid_epoch", "dev_mid_epoch"):
            found[key] = [{"step": step} | shares for step, shares in found[key].items()]
        return found


def summarise_run(run: RunResult, protocol: Protocol) -> RunSummary:
    manifest, steps = run.manifest, run.steps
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
        mid_epoch={each.step: Shares.of(each.test) for each in run.mid_epoch},
        dev_mid_epoch={each.step: Shares.of(each.dev) for each in run.mid_epoch},
        gain=gains([run], protocol.confidence) if run.test and manifest.steps else None,
        skipped_each_epoch=manifest.skipped_each_epoch,
        training=run.training,
        alerts=[Alert(each["step"], each.get("name", ""), each.get("limit")) for each in run.history.of("alert")],
        stage_seconds={
            stage: fmean([line.get(f"timing_s/{stage}", 0) for line in steps] or [0]) for stage in TIMED_STAGES
        },
    )
