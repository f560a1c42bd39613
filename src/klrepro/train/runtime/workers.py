"""verl's workers, with what a seed and a rollback need of them."""

from typing import Any

import torch
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from klrepro.train.supervisor.local_ray import use_own_rendezvous


class SeededCritic(TrainingWorker):
    """The value head is new, and verl draws it from whatever state torch's generator is in."""

    def __init__(self, config: Any) -> None:
        use_own_rendezvous()
        super().__init__(config)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset(self) -> None:
        torch.manual_seed(self.engine_config.seed)
        super().reset()


class _ConfiguredRateActor(TrainingWorker):
    """A checkpoint brings its learning rate back with Adam's moments. After a rollback, only the moments are wanted."""

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super().load_checkpoint(*args, **kwargs)
        set_learning_rate(self.engine.optimizer, self.engine.lr_scheduler, self.optimizer_config.lr)


class ResumableActor(ActorRolloutRefWorker):
    actor_worker_cls = _ConfiguredRateActor


def set_learning_rate(optimizer: Any, scheduler: Any, rate: float) -> None:
    """`rate` is the schedule's peak. The place in the schedule is kept."""
    is_torchs = isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    peak = "initial_lr" if is_torchs else "max_lr"  # Megatron's scheduler reads its peak from the group
    for group in optimizer.param_groups:
        group["lr"] *= rate / group[peak]
        group[peak] = rate
    if is_torchs:
        scheduler.base_lrs = [rate] * len(optimizer.param_groups)
