"""verl's synchronous trainer, with a KL schedule, a guard and a record hung on its hooks. The algorithms are verl's."""

import time
from statistics import fmean
from typing import Any

import ray
from omegaconf import DictConfig
from verl.trainer.ppo.core_algos import FixedKLController, get_kl_controller
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.debug import marked_timer

from klrepro.machine.gpus import GpuSampler
from klrepro.models.tokenizer import write_as_defaults
from klrepro.record.events import CheckpointEvent, PhaseEvent, ReadyEvent
from klrepro.record.history import PHASE, series
from klrepro.record.store import RunRecord
from klrepro.spec.schedules import Phase, epoch_of, phase_at, warmup_steps
from klrepro.util.files import JsonObject, write_atomically
from klrepro.verl.launch import STAGE_FILE
from klrepro.verl.metrics import (
    EVALUATION_SECONDS,
    SAVE_SECONDS,
    STALENESS,
    STEP_SECONDS,
    timer,
    undisguise,
    weight_sync_limits,
)
from klrepro.verl.runtime.batch_reading import EvaluationRecorder, batch_metrics, reward_part_metrics, timeout_metrics
from klrepro.verl.runtime.journal import Journal
from klrepro.verl.runtime.own_code import check_code_unchanged, register_own
from klrepro.verl.runtime.private import CriticWithAdapter, EarlyMetrics, NarrowPasses, SetUpStages, WorkerChoice
from klrepro.verl.runtime.rewarder import grader_in
from klrepro.verl.runtime.workers import ResumableActor, SeededCritic
from klrepro.verl.scratch import Scratch
from klrepro.verl.trainer_settings import StartStage, note_end_of, seconds_by_stage, settings_in

_FORWARD = ["input_ids", "position_ids", "loss_mask"]
_ANY_LOSS = [*_FORWARD, "prompts", "responses", "response_mask"]


# verl's timers in the order of a step. One that fails leaves no time, so the first missing is where it failed.
_STAGE_OF_TIMER = {
    "gen": "rollout",
    "old_log_prob": "actor",
    "ref": "actor",
    "values": "critic",
    "update_critic": "critic",
    "update_actor": "actor",
}


class Paused(Exception):
    """Ends a smoke test's first launch. verl's loop has no other way out between two steps."""


class RecordingTrainer(WorkerChoice, SetUpStages, EarlyMetrics, NarrowPasses, CriticWithAdapter, PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        super().__init__(config=config)
        self.settings = settings = settings_in(config)
        self.folder = settings.folder
        self.kl = settings.kl
        self.record = RunRecord(self.folder / "record")
        self.scratch = Scratch(self.folder / "scratch")
        warmup = warmup_steps(settings.steps, self.kl)
        sync_limits = weight_sync_limits(settings.dtype, config.actor_rollout_ref.rollout)
        self.journal = Journal(self.record, self.scratch, settings.guard, settings.health_limits, warmup, sync_limits)
        self.saves = settings.save_schedule
        self.evaluation_schedule = settings.evaluation_schedule
        self.gpus = GpuSampler(settings.gpus)
        self.columns = columns_by_pass(config)
        self.phase: Phase | None = None
        self.stage: str | None = "start"
        self.has_checked_code = False
        register_own("advantage")

    def choose_workers(self) -> None:
        actor_role = Role.ActorRolloutRef if Role.ActorRolloutRef in self.mapping else Role.ActorRollout
        self.role_worker_mapping[actor_role] = ray.remote(ResumableActor)
        if self.use_critic:
            self.role_worker_mapping[Role.Critic] = ray.remote(SeededCritic)
        if self.use_critic and self.settings.critic_ranks:
            nodes = self.config.trainer.nnodes
            pools = self.resource_pool_manager.resource_pool_spec
            pools["critic_pool"] = [self.settings.critic_ranks // nodes] * nodes
            self.mapping[Role.Critic] = "critic_pool"

    def on_stage_end(self, stage: StartStage) -> None:
        note_end_of(stage, self.folder)

    def on_init_end(self) -> None:
        super().on_init_end()
        self.evaluations = EvaluationRecorder(self.record, self.folder / "data", self.tokenizer)
        self.replay_buffer.on_evaluation_batch = self.evaluations.collect
        if self.config.algorithm.filter_groups.enable:
            self.replay_buffer.filter_groups(self.config.algorithm.filter_groups, self.config.data.train_batch_size)
        self._restore_kl()

    def fit(self, agent_loop_manager: Any) -> None:
        self.replay_buffer.producers = agent_loop_manager.agent_loop_workers
        self.replay_buffer.sent_uids = lambda: getattr(agent_loop_manager, "uids", ())
        self.replay_buffer.collect = getattr(agent_loop_manager, "collect", lambda: None)
        self.gpus.start()
        if "tensorboard" in self.config.trainer.logger:
            self._drop_abandoned_curves()
        self.on_stage_end("weights")
        self.record.append_event(ReadyEvent(step=self.global_steps, seconds=seconds_by_stage(self.folder)))
        write_atomically(self.folder / STAGE_FILE, "training")
        self.stage = "rollout"
        super().fit(agent_loop_manager)

    def on_train_begin(self) -> None:
        self.logger.logger["record"] = self  # one more backend of verl's tracker, which calls `log`

    def on_step_begin(self) -> None:
        pause_after = self.settings.pause_after
        if pause_after and self.global_steps > pause_after:
            raise Paused
        self.stage = None
        self.step_began = time.monotonic()
        self.gpus.take()  # what is left from the last save and evaluation
        phase = phase_at(self.global_steps, self.settings.steps, self.kl)
        if phase != self.phase:
            self.phase = phase
            self.kl_ctrl_in_reward = self._controller_for(phase)
            self.record.append_event(PhaseEvent(step=self.global_steps, phase=phase))

    def step(self, metrics: JsonObject, timing_raw: dict[str, float]) -> Any:
        self.batch = super().step(metrics, timing_raw)
        if not self.has_checked_code:  # every process has loaded its part by now
            check_code_unchanged(self.folder)
            self.has_checked_code = True
        undisguise(metrics)
        self.metrics = metrics
        oldest_weights = min(tag["min_global_steps"] for tag in self.batch.tags if not tag.get("is_padding"))
        estimator = self.config.algorithm.kl_penalty
        samples = self.config.actor_rollout_ref.rollout.n
        metrics.update(self.gpus.take() | batch_metrics(self.batch, metrics, estimator, samples))
        if self.settings.has_own_reward:
            metrics.update(reward_part_metrics(self.batch))
        if grader_in(self.folder, self.settings.scorer_version).can_time_out:
            metrics.update(timeout_metrics(self.batch))
        metrics[STALENESS] = self.global_steps - 1 - oldest_weights  # verl adds it only after the save
        self.stage = "save"
        timings = {timer(name): seconds for name, seconds in timing_raw.items()}
        self.journal.review(self.global_steps, metrics | timings, self._line_so_far)
        # verl reads these right after the step. It saves and evaluates the last step at any frequency above 0.
        self.config.trainer.save_freq = 1 if self._is_save_due() else self.saves.steps
        self.config.trainer.test_freq = 1 if self.evaluation_schedule.is_due(self.global_steps) else self.saves.steps
        return self.batch

    def on_step_end(self) -> None:
        if "save_checkpoint" in self.timing_raw:
            with marked_timer("save_checkpoint", self.timing_raw):
                write_as_defaults(self.scratch.checkpoint(self.global_steps), self.settings.template_arguments)
                self.scratch.flush_checkpoint(self.global_steps)
            self.journal.commit_checkpoint(self.global_steps, self._line_so_far(), self.kl_ctrl_in_reward.value)
        self.stage = "rollout"
        super().on_step_end()

    def on_validate_end(self) -> None:
        step = self.global_steps
        schedule = self.evaluation_schedule
        self.evaluations.finish(step, epoch_of(step, self.steps_per_epoch) if schedule.ends_an_epoch(step) else None)

    def log(self, data: JsonObject, step: int) -> None:
        self.record.write_step(step, data | {PHASE: self.phase})
        if board := self.logger.logger.get("tensorboard"):
            board.writer.flush()  # or a kill loses up to two minutes of it

    def note_stage(self) -> None:
        """Notes the stage that an exception came from, for OOM recovery."""
        unfinished = (
            stage
            for timer, stage in _STAGE_OF_TIMER.items()
            if timer not in self.timing_raw and (self.use_critic or stage != "critic")
        )
        write_atomically(self.folder / STAGE_FILE, self.stage or next(unfinished, "actor"))

    def _is_save_due(self) -> bool:
        steps = self.record.steps()
        saves = series(steps, SAVE_SECONDS)
        elapsed = sum(series(steps, STEP_SECONDS) + series(steps, EVALUATION_SECONDS))
        worked = elapsed - sum(saves) + time.monotonic() - self.step_began
        cost = fmean(saves) if saves else self.settings.save_seconds
        return self.saves.is_due(self.global_steps, cost, sum(saves), worked)

    def _line_so_far(self) -> JsonObject:
        line = self.metrics | {PHASE: self.phase}
        timing = self.timing_raw | {"step": time.monotonic() - self.step_began}
        self.add_batch_metrics(
            self.batch, line, timing, self.global_steps, (self.global_steps - 1) // self.steps_per_epoch
        )
        return line

    def _restore_kl(self) -> None:
        """Takes the phase and the KL coefficient from the record, since verl's checkpoint leaves them out."""
        history = self.record.history()
        phase = history.last(PhaseEvent)
        checkpoint = history.last(CheckpointEvent)
        if phase and checkpoint:
            self.phase = phase.phase
            self.kl_ctrl_in_reward = self._controller_for(phase.phase)
            self.kl_ctrl_in_reward.value = float(checkpoint.kl_coef)

    def _controller_for(self, phase: Phase) -> Any:
        settings = self.config.algorithm.kl_ctrl
        # Adapting 0 would keep it 0, until one KL that is NaN.
        if phase == "warmup" or settings.kl_coef == 0:
            return FixedKLController(settings.kl_coef)
        if phase == "acceleration":
            return FixedKLController(settings.kl_coef * self.kl.acceleration_scale)
        return get_kl_controller(settings)

    def _drop_abandoned_curves(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        SummaryWriter(self.scratch.tensorboard, purge_step=self.global_steps + 1).close()


def columns_by_pass(config: Any) -> dict[str, list[str]]:
    """The columns of a step's batch that each pass of a model reads. A column that is absent is skipped.

    verl sends every column to every pass, and takes each apart row by row for every mini-batch and micro-batch.
    The result is empty, which means all columns, unless the rows are our own and FSDP reads them.
    """
    actor = config.actor_rollout_ref.actor
    if not settings_in(config).batches_rollouts or actor.strategy == "megatron":
        return {}
    policy_loss = ["old_log_probs", "advantages", "rollout_is_weights"]
    if actor.use_kl_loss:
        policy_loss.append("ref_log_prob")
    return {"forward": _FORWARD, "critic": [*_ANY_LOSS, "values", "returns"], "actor": [*_ANY_LOSS, *policy_loss]}
