"""The guard, and the trainer's bookkeeping. It writes in an order from which a kill at any point can be recovered."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from klrepro.record.events import AlertEvent, BreachEvent, CheckpointEvent, TrustedEvent
from klrepro.record.history import Metrics, Step
from klrepro.record.store import RunRecord
from klrepro.spec.recipe import Guard
from klrepro.util.errors import KlreproError
from klrepro.util.files import JsonObject
from klrepro.verl.metrics import LOSS_METRIC, PPO_KL, REFERENCE_KL, VALUE_MEAN, find_mismatch, health_readings
from klrepro.verl.scratch import Scratch

_WATCHED = {"ppo_kl": PPO_KL, "reference_kl": REFERENCE_KL}
# Outputs of forward passes. They are finite for as long as the actor's and the critic's weights are.
_OUTPUTS = (PPO_KL, REFERENCE_KL, VALUE_MEAN)
_REPEAT_WITHIN_STEPS = 3
_CALM_STEPS = 3  # this many in a row end an episode, so that a value at its limit does not alert every other step


@dataclass(frozen=True)
class Reading:
    """A metric's value at a step."""

    metric: str
    value: float


def find_breach(metrics: Metrics, guard: Guard, earlier: Sequence[Metrics] = ()) -> Reading | None:
    """The reading that breaches the guard, if any. `earlier` are the steps before this one.

    A skipped update leaves the weights alone, so it counts only when it is repeated.
    """
    if harmed := _first_not_finite(metrics, _OUTPUTS):
        return harmed
    skipped = find_skipped_update(metrics)
    if skipped and any(map(find_skipped_update, earlier[-_REPEAT_WITHIN_STEPS:])):
        return skipped
    name = _WATCHED[guard.watch]
    value = float(metrics.get(name, 0))  # there is no ppo_kl while only the critic trains
    return Reading(name, value) if abs(value) > guard.limit else None


def find_skipped_update(metrics: Metrics) -> Reading | None:
    """The loss or gradient norm that was not finite. verl skips the update of such a mini-batch."""
    names = [name for name in metrics if name.endswith(("loss", "grad_norm")) and not name.startswith(LOSS_METRIC)]
    return _first_not_finite(metrics, names)


def _first_not_finite(metrics: Metrics, names: Sequence[str]) -> Reading | None:
    for name in names:
        if name in metrics and not math.isfinite(metrics[name]):
            return Reading(name, float(metrics[name]))
    return None


@dataclass
class Journal:
    record: RunRecord
    scratch: Scratch
    guard: Guard
    health_limits: Mapping[str, float]
    warmup_steps: int
    weight_sync_limits: Mapping[str, float] = field(default_factory=dict)
    _steps: list[Step] = field(init=False)

    def __post_init__(self) -> None:
        self._steps = self.record.steps()

    def review(self, step: int, metrics: Metrics, whole_line: Callable[[], JsonObject]) -> None:
        """Checks a step after its update and before its save. A breach raises, unless the guard only observes."""
        breach = find_breach(metrics, self.guard, [each.metrics for each in self._steps])
        if breach and self.guard.mode == "enforce":
            self.record.append_event(BreachEvent(step=step, **asdict(breach), limit=self.guard.limit))
            self.record.write_step(step, whole_line())
            raise KlreproError(f"The guard was breached at step {step}.")
        self._steps.append(Step(step, metrics))
        self._raise_alerts()
        # A step's KL and losses describe the weights that the step before left, so only now are those known good.
        history = self.record.history()
        follows_a_checkpoint = history.newest_checkpoint == step - 1
        if follows_a_checkpoint and history.rollback_target < step - 1:
            self.record.append_event(TrustedEvent(step=step - 1))
            self.scratch.keep_only([step - 1])

    def commit_checkpoint(self, step: int, line: JsonObject, kl_coef: float) -> None:
        """Enters a checkpoint in the record, which makes it count. Its files must have been flushed to disk."""
        self.record.write_step(step, line)
        self.record.append_event(CheckpointEvent(step=step, kl_coef=kl_coef, bytes=self.scratch.checkpoint_bytes(step)))

    def _raise_alerts(self) -> None:
        now = len(self._steps)
        lately = {alert.name for count in range(max(1, now - _CALM_STEPS), now) for alert in self._alerts_after(count)}
        for alert in self._alerts_after(now):
            if alert.name not in lately:
                self.record.append_event(alert)

    def _alerts_after(self, count: int) -> Iterator[AlertEvent]:
        """What was over its limit once the run had made so many steps."""
        steps = self._steps[:count]
        last = steps[-1]
        for name, value in health_readings(steps, self.warmup_steps).items():
            limit = self.health_limits.get(name)
            if limit is not None and (value >= limit or math.isnan(value)):
                yield AlertEvent(step=last.number, name=name, value=value, limit=limit)
        if breach := find_breach(last.metrics, self.guard, [step.metrics for step in steps[:-1]]):
            yield AlertEvent(step=last.number, name="guard", **asdict(breach), limit=self.guard.limit)
        elif skipped := find_skipped_update(last.metrics):
            yield AlertEvent(step=last.number, name="skipped_update", **asdict(skipped))
        if mismatch := find_mismatch(last, self.weight_sync_limits):
            yield mismatch
