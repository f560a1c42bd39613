"""A model that only generates. On the CPU its weights are laid out once for few rows.

A decoding step multiplies every weight by a few dozen rows. A plain product spends most of that time rearranging the
weights, and does so again for the next token. Activations and the KV cache stay in float32, where attention is fastest.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from klrepro.machine.arithmetic import is_portable_process
from klrepro.machine.processes import release_free_memory
from klrepro.models.decoding import GROUPED_ATTENTION
from klrepro.models.shape import MIN_WIDTH
from klrepro.models.shared_prefixes import share_prefixes
from klrepro.models.token_tree import allow_trees

_USUAL_ROWS = 32

_Product = Callable[[torch.Tensor], torch.Tensor]


def load_frozen(
    folder: Path | str, dtype: str, adapter_config: Mapping[str, Any] | None = None, device: str = "cpu"
) -> Any:
    """Loads a model whose products are in `dtype`. With PEFT's `adapter_config` it gets an adapter."""
    stored = "auto" if device == "cpu" else getattr(torch, dtype)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=stored, attn_implementation=GROUPED_ATTENTION)
    if adapter_config:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(**adapter_config), model)
    if device != "cpu":
        return model.to(device).eval()
    if model.config.hidden_size >= MIN_WIDTH:
        fuse_adapters(model)
        for name, layer in list(model.named_modules()):
            if type(layer) is torch.nn.Linear and ".lora_" not in name:
                model.set_submodule(name, PrearrangedLinear(layer, getattr(torch, dtype)))
    allow_trees(model)
    share_prefixes(model)
    release_free_memory()  # of the weights as they were before they were rearranged
    return model.float().eval()


def load_adapter_weights(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """Copies `weights`, which have the names of PEFT's files, into the adapter. A missing one is an error."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(weights["base_model.model." + name.replace(".default.", ".")])


def fuse_adapters(model: Any) -> None:
    """Has each of PEFT's adapters add its output in one product, in place of three passes over that output."""
    for layer in model.modules():
        for name in getattr(layer, "lora_A", ()):
            layer.lora_variant.setdefault(name, _FusedAdapter)


class _FusedAdapter:
    """Plain LoRA, as one of PEFT's variants. It cannot be merged."""

    @staticmethod
    def forward(layer: Any, active_adapter: str, x: torch.Tensor, result: torch.Tensor, **_: Any) -> torch.Tensor:
        rows = layer.lora_dropout[active_adapter](x).flatten(0, -2)
        # The copy comes first. Straight after one of FBGEMM's products, MKL's portable ones take four times as long.
        total = result.flatten(0, -2).clone()
        narrow = layer.lora_A[active_adapter].weight @ rows.T
        widening = layer.lora_B[active_adapter].weight
        total.addmm_(narrow.T.to(total.dtype), widening.T.to(total.dtype), alpha=layer.scaling[active_adapter])
        return total.view_as(result)


class PrearrangedLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias = layer.bias
        self._multiply = _prearranged_product(layer.weight.detach(), dtype)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        product = self._multiply(rows)
        return product if self.bias is None else product + self.bias


def _prearranged_product(weight: torch.Tensor, dtype: torch.dtype) -> _Product:
    if dtype == torch.float32 and fits_float16(weight):
        return Float16Product(weight)
    if is_portable_process() or (dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        rounded = weight.to(dtype)
        return lambda rows: torch.nn.functional.linear(rows.to(dtype), rounded).float()
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _USUAL_ROWS)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows.to(dtype), reordered, None, "none", [], "").float()


class Float16Product:
    """Multiplies rows in float32 by a weight that is kept in float16, so that half as many bytes come from memory.

    The bits are the same with AVX2 and AVX-512, on any number of threads, and whatever other rows there are.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), None)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        flat = rows.flatten(0, -2)
        count = len(flat)
        # With AVX2, FBGEMM takes six rows at a time. Its kernels for one or two that are left add in another order.
        if count % 6 in (1, 2):
            flat = torch.cat([flat, flat.new_zeros(2, flat.shape[1])])
        return torch.ops.quantized.linear_dynamic_fp16(flat, self._weight)[:count].unflatten(0, rows.shape[:-1])


def fits_float16(weight: torch.Tensor) -> bool:
    """Within its range float16 holds a bfloat16 number exactly, or to 3e-8 if the number is under 1e-5."""
    if weight.element_size() != 2 or "fbgemm" not in torch.backends.quantized.supported_engines:
        return False
    return float(weight.abs().max()) <= torch.finfo(torch.float16).max
