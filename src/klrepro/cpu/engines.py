"""verl's FSDP2 engines, registered for the CPU. Their forward, loss and optimizer arithmetic is unchanged."""

import os
from pathlib import Path
from typing import Any

from verl.utils import torch_functional
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from klrepro.cpu.frozen_layers import map_frozen_weights
from klrepro.cpu.tree_passes import PolicyTreePasses, ValueTreePasses
from klrepro.models.token_tree import allow_trees
from klrepro.verl.launch import SHARE_PREFIXES
from klrepro.verl.runtime.private import BeforeSharding, NoReferenceOffload
from klrepro.verl.runtime.value_model import AnyAttentionValueEngine

# GPUs have flash-attn's kernel for this. Of verl's two stand-ins, the default one loops over every token in Python.
torch_functional.logprobs_from_logits_v2 = torch_functional.logprobs_from_logits_naive


class _Stationary:
    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """Does nothing, since there is nowhere to offload to."""


class _CpuModel(BeforeSharding):
    model_config: Any
    engine_config: Any

    def prepare_module(self, module: Any) -> None:
        settings = self.model_config
        model = module.get_base_model() if settings.lora_rank > 0 else module
        is_verls_pass = settings.use_remove_padding or settings.use_fused_kernels
        if SHARE_PREFIXES in os.environ and not is_verls_pass:
            allow_trees(model)
        if settings.lora_rank > 0 and not settings.lora.get("merge"):  # merging writes to the frozen weights
            in_float32 = (self.engine_config.mixed_precision or {}).get("param_dtype") in ("fp32", "float32")
            # A fused kernel reads the output layer's weight itself.
            with_output_layer = not settings.use_fused_kernels
            map_frozen_weights(
                model, Path(settings.local_path), in_float32=in_float32, with_output_layer=with_output_layer
            )


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuPolicyEngine(_Stationary, _CpuModel, PolicyTreePasses, NoReferenceOffload, FSDPEngineWithLMHead):
    pass


@EngineRegistry.register(model_type="value_model", backend="fsdp2", device="cpu")
class CpuValueEngine(_Stationary, _CpuModel, ValueTreePasses, AnyAttentionValueEngine):
    pass
