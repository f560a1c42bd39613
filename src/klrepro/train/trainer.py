"""verl's synchronous trainer, with a KL schedule and a run record hung on its hooks. The algorithms are verl's."""

from pathlib import Path
from typing import Any

import ray
import torch
from omegaconf import DictConfig
from verl.single_controller.base.decorator import Dispatch, register
from verl.trainer.ppo.core_algos import FixedKLController, get_kl_controller
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.workers.engine_workers import TrainingWorker

from klrepro.recipe.plan import epoch_of
from klrepro.recipe.schema import Kl
from klrepro.record.store import RunRecord
from klrepro.train.evaluation import EvaluationRecorder
from klrepro.train.kl_phases import Phase, phase_at
from klrepro.train.verl_private import WorkerChoice


class SeededCritic(TrainingWorker):
    """The value head is new, and verl draws it from whatever state torch's generator is in."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset(self) -> None:
        torch.manual_seed(self.engine_config.seed)
        super().reset()


class RecordingTrainer(WorkerChoice, PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        super().__init__(config=config)
        self.record = RunRecord(Path(config.klrepro.record))
        self.kl = Kl(**config.klrepro.kl)
        self.phase: Phase | None = None

    def choose_workers(self) -> None:
        if self.use_critic:
            self.role_worker_mapping[Role.Critic] = ray.remote(SeededCritic)

    def on_init_end(self) -> None:
        super().on_init_end()
        self.evaluations = EvaluationRecorder(self.record, Path(self.config.klrepro.data), self.tokenizer)
        self.replay_buffer.on_evaluation_batch = self.evaluations.collect

    def fit(self, agent_loop_manager: Any) -> None:
        self.replay_buffer.producers = agent_loop_manager.agent_loop_workers
        super().fit(agent_loop_manager)

    def on_train_begin(self) -> None:
        self.logger.logger["record"] = self  # one more backend of verl's tracker, which calls `log`

    def on_step_begin(self) -> None:
        phase = phase_at(self.global_steps, self.config.klrepro.steps, self.kl)
        if phase != self.phase:
            self.phase, self.kl_ctrl_in_reward = phase, self._controller_for(phase)
            self.record.append_event(self.global_steps, "phase", phase=phase)

    def on_validate_end(self) -> None:
        self.evaluations.finish(self.global_steps, epoch_of(self.global_steps, self.steps_per_epoch))

    def log(self, data: dict[str, Any], step: int) -> None:
        self.record.append_metrics(step, data | {"kl/phase": self.phase})

    def _controller_for(self, phase: Phase) -> Any:
        settings = self.config.algorithm.kl_ctrl
        if phase == "warmup":
            return FixedKLController(settings.kl_coef)
        if phase == "acceleration":
            return FixedKLController(settings.kl_coef * self.kl.acceleration_scale)
        return get_kl_controller(settings)
