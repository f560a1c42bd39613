"""The frozen layers of a model that trains an adapter on the CPU.

verl would hold their weights in float32, and FSDP would copy each layer for every pass. Here they come from the model's
own files. A small model's are laid out once for their products. A large one's stay mapped into memory, where the actor
and the critic share them.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from klrepro.machine.arithmetic import is_portable_process
from klrepro.models.frozen import Float16Product, fits_float16, fuse_adapters
from klrepro.models.shape import MIN_WIDTH, weight_files

_MAX_PREARRANGED_WEIGHTS = 500_000_000  # each takes 4 bytes, for the forward and the backward pass
_EMBEDDING = "model.embed_tokens.weight"

_Linear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class _Products(NamedTuple):
    """A layer's product with its input, and the transposed layer's with the gradient."""

    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor], torch.Tensor]


def map_frozen_weights(model: Any, folder: Path, *, in_float32: bool, with_output_layer: bool) -> None:
    """Replaces the model's frozen layers. One that the files name otherwise stays as it is."""
    stored = {name: weight for path in weight_files(folder) for name, weight in load_file(path).items()}
    is_wide = model.config.hidden_size >= MIN_WIDTH
    is_small = sum(weight.numel() for weight in stored.values()) <= _MAX_PREARRANGED_WEIGHTS
    linear = torch.nn.functional.linear if is_wide and is_portable_process() else _fastest_linear
    if is_wide:
        fuse_adapters(model)
    if is_wide and with_output_layer and _EMBEDDING in stored and type(model.model.embed_tokens) is torch.nn.Embedding:
        model.model.embed_tokens = _FrozenEmbedding(stored[_EMBEDDING], torch.float32 if in_float32 else torch.bfloat16)
    for name, layer in list(model.named_modules()):
        if name.endswith(".base_layer"):
            weight = stored.get(name.removesuffix("base_layer") + "weight")
        elif name == "lm_head" and is_wide and with_output_layer:
            weight = stored.get(_EMBEDDING if model.config.tie_word_embeddings else "lm_head.weight")
        else:
            continue
        if type(layer) is not torch.nn.Linear or weight is None or weight.shape != layer.weight.shape:
            continue
        if in_float32 and is_wide and is_small and fits_float16(weight):
            products = _Products(Float16Product(weight), Float16Product(weight.T))
        else:
            products = _converting_products(weight, linear)
        model.set_submodule(name, FrozenLinear(weight, layer.bias, products))


class FrozenLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, products: _Products) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias  # the weight is no parameter, so FSDP and checkpoints leave it out
        self._products = products

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            rows = rows.to(torch.get_autocast_dtype("cpu"))
        product = _FrozenProduct.apply(rows, self._products)
        return product if self.bias is None else product + self.bias


class _FrozenEmbedding(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = weight
        self._dtype = dtype

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.weight[tokens].to(self._dtype).requires_grad_(torch.is_grad_enabled())  # as verl has it


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, products: _Products) -> torch.Tensor:
        context.products = products
        return products.forward(rows)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.products.backward(gradient), None


def _converting_products(weight: torch.Tensor, linear: _Linear) -> _Products:
    """Converts the weight again for the backward pass. Autograd would keep every layer's converted copy."""
    return _Products(
        forward=lambda rows: linear(rows, _converted(weight, rows.dtype)),
        backward=lambda gradient: linear(gradient, _converted(weight, gradient.dtype).T),
    )


def _fastest_linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if rows.dtype == torch.float32:  # torch would choose MKL, which has half of oneDNN's speed on AMD's AVX-512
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
