"""verl's workers, with what a seed, a rollback and LoRA need of them."""

from functools import partial
from typing import Any

import torch
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from klrepro.train.runtime.verl_private import set_adapter_builder
from klrepro.train.supervisor.local_ray import use_own_rendezvous

# verl's checkpoint of LoRA keeps the weights with "lora_" in their name. PEFT puts this name into the value head's.
_CRITIC_ADAPTER = "lora_critic"


class _SeededWorker(TrainingWorker):
    """verl draws an adapter and a value head from whatever state torch's generator is in."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset(self) -> None:
        torch.manual_seed(self.engine_config.seed)
        super().reset()


class SeededCritic(_SeededWorker):
    def __init__(self, config: Any) -> None:
        use_own_rendezvous()
        super().__init__(config)
        set_adapter_builder(self.engine, partial(add_critic_adapter, self.model_config))


def add_critic_adapter(settings: Any, model: Any) -> Any:
    """verl would wrap the critic as a language model, which fails, and would freeze its value head."""
    from peft import LoraConfig, TaskType, get_peft_model
    from verl.utils.py_functional import convert_to_regular_types

    config = LoraConfig(
        task_type=TaskType.TOKEN_CLS,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=convert_to_regular_types(settings.target_modules),
        exclude_modules=convert_to_regular_types(settings.exclude_modules),
        modules_to_save=["score"],  # the head is trained whole; unnamed, it would count among "all-linear"
    )
    model.enable_input_require_grads()  # for gradient checkpointing
    return get_peft_model(model, config, adapter_name=_CRITIC_ADAPTER)


class _ConfiguredRateActor(_SeededWorker):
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
