"""Runs a whole model on only the distinct tokens of a batch.

Sequences that begin alike form a tree: the system message is its trunk, each question a branch, and each answer a twig.
The model reads the tree's nodes as one row, each at its own position, and a node attends to its ancestors. Outputs and
gradients are those of the padded batch, but for rounding.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from klrepro.models.shape import MIN_WIDTH

_TREE_ATTENTION = "klrepro_tree"
# In these, tokens meet only in plain causal attention, and know their place only from their position ids.
_MODEL_TYPES = ("llama", "qwen2", "qwen3")
_MIN_CHUNK = 64
_CHUNKS_IN_THE_LONGEST = 4  # which bounds how often a key is copied


class Attention(Protocol):
    def attend(self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Takes tensors of the shape [1, heads, tokens, width], and returns [1, tokens, heads, width]."""


def allow_trees(model: Any) -> None:
    """Lets a model of transformers read trees, if it is of a kind that can. It still reads padded batches."""
    config = model.config
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    is_plain = config.model_type in _MODEL_TYPES and not has_window and not config.attention_dropout
    if is_plain and config.hidden_size >= MIN_WIDTH:
        model.set_attn_implementation(_TREE_ATTENTION)


def reads_trees(model: Any) -> bool:
    return bool(model.config._attn_implementation == _TREE_ATTENTION)


def model_inputs(tokens: torch.Tensor, positions: torch.Tensor, attention: Attention) -> dict[str, Any]:
    """The arguments with which a model reads one row of tokens, and leaves it to `attention` what each sees."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        "attention_mask": torch.empty(1, 1, 0, 0),  # given any mask of four axes, transformers builds none
        "tree_attention": attention,
    }


class TokenTree:
    """The distinct tokens of some sequences, numbered depth first. So a node's descendants follow it without a gap."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        capacity = sum(map(len, sequences))
        tokens: list[int] = []
        positions: list[int] = []
        subtree_ends = np.empty(capacity, dtype=np.int64)
        paths = {}
        previous: list[int] = []
        path = np.empty(0, dtype=np.int64)
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = shared_length([previous, sequence])
            first_new = len(tokens)
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            path = np.concatenate([path[:shared], np.arange(first_new, len(tokens))])
            subtree_ends[path] = len(tokens)
            paths[index] = torch.from_numpy(path)
            previous = sequence

        self.tokens = torch.tensor(tokens)
        self.positions = torch.tensor(positions)
        self.paths = [paths[index] for index in range(len(sequences))]
        """For each sequence, the node of each of its tokens."""
        self._chunk_size = max(_MIN_CHUNK, max(map(len, sequences)) // _CHUNKS_IN_THE_LONGEST)
        self._divide(torch.from_numpy(subtree_ends[: len(tokens)]))

    def _divide(self, subtree_ends: torch.Tensor) -> None:
        """Cuts the nodes into chunks, so that attention does not cost the square of the whole tree.

        All that a chunk sees is itself and the ancestors of its first node.
        """
        seen_by_chunk = []
        self._masks = []
        for chunk in torch.arange(len(subtree_ends)).split(self._chunk_size):
            seen = (subtree_ends[: chunk[-1] + 1] > chunk[0]).nonzero()[:, 0]
            seen_by_chunk.append(seen)
            self._masks.append((seen <= chunk[:, None]) & (chunk[:, None] < subtree_ends[seen]))
        self._seen = torch.cat(seen_by_chunk)

    def attend(self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        counts = [mask.shape[1] for mask in self._masks]
        queries = query.split(self._chunk_size, dim=2)
        keys = _tokens_of(key, self._seen).split(counts, dim=2)
        values = _tokens_of(value, self._seen).split(counts, dim=2)
        outputs = [
            torch.nn.functional.scaled_dot_product_attention(*chunk, scale=layer.scaling, enable_gqa=True)
            for chunk in zip(queries, keys, values, self._masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def shared_length(sequences: Sequence[list[int]]) -> int:
    """The number of tokens with which all the sequences begin."""
    first = min(sequences)
    last = max(sequences)
    for length, (token, other) in enumerate(zip(first, last, strict=False)):
        if token != other:
            return length
    return len(first)


def _tokens_of(states: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
    """Selects along the tokens of [1, heads, tokens, width]. In memory a token's heads lie together."""
    return states[0].transpose(0, 1).index_select(0, nodes).transpose(0, 1)[None]


def _attention(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    tree_attention: Attention | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if tree_attention is None:
        return sdpa_attention_forward(layer, query, key, value, mask, **options)
    return tree_attention.attend(layer, query, key, value), None


AttentionInterface.register(_TREE_ATTENTION, _attention)
AttentionMaskInterface.register(_TREE_ATTENTION, sdpa_mask)
