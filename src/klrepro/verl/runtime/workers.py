"""verl's workers, with what a seed, a rollback, the guard, LoRA and our settings for speed need of them."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, TaskType, get_peft_model
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.metric import AggregationType, Metric
from verl.utils.py_functional import convert_to_regular_types
from verl.utils.torch_functional import masked_mean
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.padding import no_padding_2_padding

import klrepro.verl.runtime.varlen_attention  # noqa: F401  (registers it)
from klrepro.models.shared_prefixes import share_prefixes
from klrepro.verl.launch import SHARE_PREFIXES
from klrepro.verl.local_ray import use_own_rendezvous
from klrepro.verl.metrics import PPO_KL
from klrepro.verl.runtime.own_code import register_own
from klrepro.verl.runtime.private import adapter_builder, output_layer_in_the_root, set_adapter_builder
from klrepro.verl.runtime.value_model import register_for_cuda

# verl's checkpoint of LoRA keeps the weights with "lora_" in their name. PEFT puts this name into the value head's.
_CRITIC_ADAPTER = "lora_critic"
_MOST_LOG_RATIO = 20.0  # as in verl's own losses


def add_critic_adapter(settings: Any, model: Any) -> Any:
    """Gives the critic its adapter. verl would wrap it as a language model, which fails, and freeze its value head."""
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


def halve_frozen_weights(engine: Any, model: Any) -> Any:
    """Keeps the frozen weights in bfloat16 where FSDP2 rounds them for every pass anyway, so no number changes.

    verl's model_dtype would also round the adapter and RoPE's frequencies.
    """
    passes = (engine.engine_config.mixed_precision or {}).get("param_dtype", "bf16")
    is_merged = engine.model_config.lora.get("merge")
    if engine.engine_config.strategy == "fsdp2" and passes in ("bf16", "bfloat16") and not is_merged:
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(torch.bfloat16)
    return model


def loss_with_ppo_kl(loss_fn: Callable[..., Any], model_output: Any, data: Any, **others: Any) -> Any:
    """Adds ppo_kl, which the guard watches, to the metrics of a loss that lacks it, as GPG's and a user's may."""
    loss, metrics = loss_fn(model_output=model_output, data=data, **others)
    if PPO_KL not in metrics:
        padded = data.select("response_mask", "old_log_probs").to_padded_tensor()
        log_ratio = no_padding_2_padding(model_output["log_probs"].detach(), data) - padded["old_log_probs"]
        ppo_kl = masked_mean(-log_ratio.clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO), padded["response_mask"].bool())
        metrics[PPO_KL] = Metric(value=ppo_kl.item(), aggregation=AggregationType.MEAN)
    return loss, metrics


class _Worker(TrainingWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset(self) -> None:
        # verl has chosen the attention by now. Its name would be saved with the model, and bind whoever loads that.
        vars(self.model_config.hf_config).pop("attn_implementation", None)
        with output_layer_in_the_root() if self.model_config.use_fused_kernels else nullcontext():
            super().reset()
        if SHARE_PREFIXES in os.environ:
            model = self.engine.module
            share_prefixes(model.get_base_model() if self.model_config.lora_rank > 0 else model)


class _SeededWorker(_Worker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset(self) -> None:
        """Builds the model from the run's seed. verl draws new weights from whatever state torch's generator is in."""
        if self.model_config.lora_rank > 0:
            set_adapter_builder(self.engine, partial(self._with_adapter, self.adapter_builder()))
        torch.manual_seed(self.engine_config.seed)
        super().reset()

    def adapter_builder(self) -> Callable[[Any], Any]:
        return adapter_builder(self.engine)

    def _with_adapter(self, build: Callable[[Any], Any], model: Any) -> Any:
        return halve_frozen_weights(self.engine, build(model))


class SeededCritic(_SeededWorker):
    def __init__(self, config: Any) -> None:
        use_own_rendezvous()
        if "attn_implementation" in config.model_config.override_config:
            register_for_cuda()
        super().__init__(config)

    def adapter_builder(self) -> Callable[[Any], Any]:
        return partial(add_critic_adapter, self.model_config)


class _ConfiguredRateActor(_SeededWorker):
    """An actor that keeps its configured learning rate. A checkpoint would bring the old one back after a rollback."""

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def set_loss_fn(self, loss_fn: Callable[..., Any]) -> None:
        register_own("loss")
        super().set_loss_fn(partial(loss_with_ppo_kl, loss_fn))

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super().load_checkpoint(*args, **kwargs)
        set_learning_rate(self.engine.optimizer, self.engine.lr_scheduler, self.optimizer_config.lr)


class ResumableActor(ActorRolloutRefWorker):
    actor_worker_cls = _ConfiguredRateActor
    ref_worker_cls = _Worker


def set_learning_rate(optimizer: Any, scheduler: Any, rate: float) -> None:
    """Makes `rate` the schedule's peak, and keeps the place in the schedule."""
    is_torchs = isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    peak = "initial_lr" if is_torchs else "max_lr"  # Megatron's scheduler reads its peak from the group
    for group in optimizer.param_groups:
        group["lr"] *= rate / group[peak]
        group[peak] = rate
    if is_torchs:
        scheduler.base_lrs = [rate] * len(optimizer.param_groups)
