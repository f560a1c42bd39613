"""What LoRA needs beyond verl's own support."""

from typing import Any

import torch
from peft import LoraConfig, TaskType, get_peft_model
from verl.utils.py_functional import convert_to_regular_types

# verl's checkpoint of LoRA keeps the weights with "lora_" in their name. PEFT puts this name into the value head's.
_CRITIC_ADAPTER = "lora_critic"


def add_critic_adapter(settings: Any, model: Any) -> Any:
    """verl would wrap the critic as a language model, which fails, and would freeze its value head."""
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
    """Where FSDP2 rounds them to bfloat16 for every pass anyway, so that no number changes.

    verl's model_dtype would also round the adapter and RoPE's frequencies.
    """
    passes = (engine.engine_config.mixed_precision or {}).get("param_dtype", "bf16")
    is_merged = engine.model_config.lora.get("merge")
    if engine.engine_config.strategy == "fsdp2" and passes in ("bf16", "bfloat16") and not is_merged:
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(torch.bfloat16)
    return model
