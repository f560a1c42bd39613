"""vLLM's LoRA products for the CPU, made to take what its GPU kernels take."""

from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class LoraProducts(PunicaWrapperCPU):
    def add_expand(self, y: torch.Tensor, x: Any, lora_b_stacked: Any, *args: Any, **kwargs: Any) -> None:
        """Under tensor parallelism a merged layer passes every rank's copy of `x`. The GPU kernel reads the first."""
        rank = lora_b_stacked[0].shape[-1]
        super().add_expand(y, [each[..., :rank] for each in x], lora_b_stacked, *args, **kwargs)
