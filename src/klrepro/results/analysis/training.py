"""What a run's steps and events say about its training. A figure that is unknown or not finite is None."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median, variance

from klrepro.machine.gpus import GPU_IDLE_SHARE, GPU_PEAK_MEMORY_GB, GPU_UTILIZATION
from klrepro.record.events import (
    EpochEvaluationEvent,
    FallbackEvent,
    GoingBack,
    OutOfMemoryEvent,
    PhaseEvent,
    RollbackEvent,
)
from klrepro.record.history import History, Step, series, steps_in_phase
from klrepro.record.manifest import Manifest
from klrepro.spec.schedules import is_near_target
from klrepro.verl.config.resolved import KlController, VerlConfig
from klrepro.verl.metrics import (
    COMMON_KL,
    NO_SIGNAL,
    PPO_KL,
    REFERENCE_KL,
    REWARD,
    SAMPLES,
    STEP_SECONDS,
    TOKENS,
    UPDATE_SECONDS,
    WORKER_MEMORY_GB,
    seconds_without_the_save,
)


@dataclass(frozen=True)
class Cost:
    """What a run took up to an evaluation. Abandoned steps count, and start-up and evaluations do not."""

    samples: int
    device_hours: float


@dataclass(frozen=True)
class Training:
    steps: int
    rollbacks: int
    final_lr: float
    grpo_from_step: int | None
    rungs: list[str]
    """The remedies that were taken after running out of memory. The name is summary.json's."""
    end_of_stable_epoch: int | None
    """The last evaluated epoch before the acceleration phase."""
    saturated_share: float | None
    """The share of adaptive steps on which KL was so far from its target that the controller moved at full rate."""
    mean_kl: float | None
    kl_variance: float | None
    """The variance of KL's change from step to step, since KL also drifts upwards."""
    warmup_ppo_kl: float | None
    update_seconds: float | None
    tokens_per_second: float | None
    gpu_utilization: float | None
    gpu_idle_share: float | None
    peak_memory_gb: float | None
    """The peak of the fullest GPU, or on a CPU of the largest worker."""
    costs: list[Cost]
    """The cost up to each evaluated epoch, from 0."""
    mean_reward: float | None
    """The mean over the training samples, with the format score and before the KL penalty."""
    mean_reference_kl: float | None
    """The mean KL by k3, where mean_kl is by the arm's own estimator. Records that lack k3 give mean_kl."""
    groups_without_signal: float | None
    """The share of the prompts drawn whose samples all had one reward. It is None with one sample a prompt."""

    def cost_at(self, epoch: int) -> Cost:
        """Gives the cost up to an epoch. A stopped run stays at its last evaluated one."""
        return self.costs[min(epoch, len(self.costs) - 1)]


def summarise_training(manifest: Manifest, history: History, all_steps: Sequence[Step]) -> Training:
    """`all_steps` has the abandoned steps too, which count only for the costs."""
    steps = [step for step in all_steps if not step.abandoned]
    verl = VerlConfig.of(manifest)
    last_going_back = history.last(GoingBack)
    fallback = history.last(FallbackEvent)
    kl = series(steps, REFERENCE_KL)
    common_kl = series(steps, COMMON_KL)
    warmup_ppo_kl = series(steps_in_phase(steps, "warmup"), PPO_KL)
    return Training(
        steps=len(steps),
        rollbacks=len(history.of(RollbackEvent)),
        final_lr=last_going_back.lr if last_going_back else verl.actor_lr,
        grpo_from_step=fallback.to_step + 1 if fallback else None,
        rungs=[event.remedy for event in history.of(OutOfMemoryEvent)],
        end_of_stable_epoch=_end_of_stable_epoch(history),
        saturated_share=_saturated_share(steps, verl.kl_controller),
        mean_kl=if_finite(fmean, kl),
        kl_variance=if_finite(variance, [after - before for before, after in pairwise(kl)], least=2),
        warmup_ppo_kl=if_finite(fmean, [abs(value) for value in warmup_ppo_kl]),
        update_seconds=if_finite(median, series(steps, UPDATE_SECONDS)),
        tokens_per_second=if_finite(median, _tokens_per_second(steps)),
        gpu_utilization=if_finite(fmean, series(steps, GPU_UTILIZATION)),
        gpu_idle_share=if_finite(fmean, series(steps, GPU_IDLE_SHARE)),
        peak_memory_gb=if_finite(max, _memory_peaks(steps)),
        costs=[cost_up_to(event.step, all_steps, manifest) for event in history.of(EpochEvaluationEvent)],
        mean_reward=if_finite(fmean, series(steps, REWARD)),
        mean_reference_kl=if_finite(fmean, common_kl if len(common_kl) == len(kl) else kl),
        groups_without_signal=if_finite(fmean, series(steps, NO_SIGNAL)),
    )


def cost_up_to(last_step: int, all_steps: Sequence[Step], manifest: Manifest) -> Cost:
    """Sums the steps up to the last time that the run made `last_step`."""
    count = max((place for place, step in enumerate(all_steps, 1) if step.number == last_step), default=0)
    made = all_steps[:count]
    seconds = sum(series(made, STEP_SECONDS))
    return Cost(samples=round(sum(series(made, SAMPLES))), device_hours=seconds * manifest.hardware.ranks / 3600)


def if_finite(statistic: Callable[[Sequence[float]], float], values: Sequence[float], least: int = 1) -> float | None:
    """Gives a statistic of the values, or None if there are fewer than `least` or one is not finite."""
    if len(values) < least or not all(map(math.isfinite, values)):
        return None
    return float(statistic(values))


def _saturated_share(steps: Sequence[Step], controller: KlController) -> float | None:
    if not controller.coef:
        return None
    adaptive_kl = series(steps_in_phase(steps, "stable"), REFERENCE_KL)
    return if_finite(fmean, [not is_near_target(kl, controller.target) for kl in adaptive_kl])


def _tokens_per_second(steps: Sequence[Step]) -> list[float]:
    return [step.metrics[TOKENS] / seconds_without_the_save(step) for step in steps if TOKENS in step.metrics]


def _memory_peaks(steps: Sequence[Step]) -> list[float]:
    peaks = series(steps, GPU_PEAK_MEMORY_GB)
    if not peaks:
        for name in WORKER_MEMORY_GB:
            peaks += series(steps, name)
    return peaks


def _end_of_stable_epoch(history: History) -> int | None:
    last_phase = history.last(PhaseEvent)
    if last_phase is None or last_phase.phase != "acceleration":
        return None
    epochs_before = [event.epoch for event in history.of(EpochEvaluationEvent) if event.step < last_phase.step]
    return max(epochs_before, default=None)
