"""verl's FSDP2 engines, registered for the CPU. Their forward, loss and optimizer arithmetic is unchanged."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from verl.utils import torch_functional
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from klrepro.cpu.tree_passes import PolicyTreePasses, ValueTreePasses
from klrepro.machine.arithmetic import is_portable_process
from klrepro.models.frozen import Float16Product, fits_float16
from klrepro.models.shape import weight_files
from klrepro.models.token_tree import allow_trees
from klrepro.verl.launch import SHARE_PREFIXES
from klrepro.verl.runtime.private import BeforeSharding, NoReferenceOffload
from klrepro.verl.runtime.value_model import AnyAttentionValueEngine

_MAX_PREARRANGED_WEIGHTS = 500_000_000  # each takes 4 bytes, for the forward and the backward pass


def map_frozen_weights(model: Any, folder: Path, *, in_float32: bool, with_output_layer: bool) -> None:
    """Takes the frozen weights of a model with an adapter from the model's own files, and out of FSDP's hands.

    verl would hold them in float32, and FSDP would copy each layer for every pass. A small model's are laid out once for
    their products. A large one's stay mapped into memory, where the actor and the critic share them. A layer that the
    files name otherwise stays as it is.
    """
    stored = {name: weight for path in weight_files(folder) for name, weight in load_file(path).items()}
    is_small = sum(weight.numel() for weight in stored.values()) <= _MAX_PREARRANGED_WEIGHTS
    for name, layer in list(model.named_modules()):
        if name.endswith(".base_layer"):
            weight = stored.get(name.removesuffix("base_layer") + "weight")
        elif name == "lm_head" and with_output_layer:
            weight = stored.get("model.embed_tokens.weight" if model.config.tie_word_embeddings else "lm_head.weight")
        else:
            continue
        if type(layer) is torch.nn.Linear and weight is not None and weight.shape == layer.weight.shape:
            prearranges = in_float32 and is_small and fits_float16(weight)
            model.set_submodule(name, FrozenLinear(weight, layer.bias, prearranges=prearranges))


class FrozenLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, *, prearranges: bool) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias  # the weight is no parameter, so FSDP and checkpoints leave it out
        self._products = _Products(Float16Product(weight), Float16Product(weight.T)) if prearranges else _mapped(weight)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            rows = rows.to(torch.get_autocast_dtype("cpu"))
        product = _FrozenProduct.apply(rows, self._products)
        return product if self.bias is None else product + self.bias


class _Products(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor], torch.Tensor]


def _mapped(weight: torch.Tensor) -> _Products:
    """Converts the weight again for the backward pass. Autograd would keep every layer's converted copy."""
    return _Products(
        forward=lambda rows: _linear(rows, _converted(weight, rows.dtype)),
        backward=lambda gradient: _linear(gradient, _converted(weight, gradient.dtype).T),
    )


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, products: _Products) -> torch.Tensor:
        context.products = products
        return products.forward(rows)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.products.backward(gradient), None


def _linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # torch would choose MKL, which has half of oneDNN's speed on AMD's AVX-512.
    if rows.dtype == torch.float32 and not is_portable_process():
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return torch.nn.functional.linear(rows, weight)


def _converted(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The weight in that type, valid until the next call. Fresh memory would cost more than the conversion does."""
    if weight.dtype == dtype:
        return weight
    return _buffer(weight.numel(), dtype).view_as(weight).copy_(weight)


@functools.cache
def _buffer(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype)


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
