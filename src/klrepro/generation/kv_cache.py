"""Decoding on a CPU is bound by copies of the key-value cache. These two pieces avoid them; the maths is the same."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

GROUPED_ATTENTION = "klrepro_grouped"
"""An `attn_implementation` for a model that only generates."""


class _PreallocatedLayer(DynamicLayer):
    """Writes each token into a preallocated buffer. transformers copies the whole layer to append one."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffers: list[torch.Tensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._buffers:
            self.lazy_initialization(keys, values)
            self._buffers = [new.new_empty(*new.shape[:2], self._capacity, new.shape[3]) for new in (keys, values)]
        start = self.get_seq_length()
        end = start + keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Copies only the rows that move. Those of a large model are gigabytes."""
        if len(indices) > len(self.keys):
            keys, values = self.keys[indices], self.values[indices]
            self._buffers = []
            self.update(keys, values)
            return
        moved = (indices != torch.arange(len(indices))).nonzero()[:, 0]
        for filled in (self.keys, self.values):
            filled[moved] = filled[indices[moved]]
        self._buffers = [buffer[: len(indices)] for buffer in self._buffers]
        self.keys, self.values = self.keys[: len(indices)], self.values[: len(indices)]


def preallocated_cache(model: Any, capacity: int) -> Any:
    cache = DynamicCache(config=model.config)
    cache.layers = [_PreallocatedLayer(capacity) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


def cache_bytes(model: Any, tokens: int) -> int:
    """Of one row."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * width * tokens * model.dtype.itemsize


def _grouped_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """With a padding mask, transformers repeats the cache for every query head that shares it.

    For a single new token, those heads can stand in as the query's positions instead.
    """
    rows, heads, new_tokens, width = query.shape
    if new_tokens > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(GROUPED_ATTENTION, _grouped_attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, sdpa_mask)
