"""Computes a token once, however many sequences of a batch begin with the same tokens up to it.

In a causal model a token's activations depend only on the tokens before it. So the system prompt is the same work in
every sequence, and a prompt is the same work for all its samples. The linear layers, which take nearly all the time,
are given only the distinct tokens, and no padding. Attention still sees the whole batch. Outputs and gradients stay the
same but for rounding. This serves any model with any attention; one that reads a `token_tree` does without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from klrepro.models.shape import MIN_WIDTH
from klrepro.models.token_tree import reads_trees

_MIN_SAVING_IF_NARROW = 0.2
_TOKEN_WISE_NAMES = ("q_proj", "k_proj", "v_proj", "o_proj", "lm_head")


@dataclass(frozen=True)
class _DistinctTokens:
    """Maps between a batch and its distinct tokens. A place is an index into the flattened batch."""

    batch_shape: torch.Size
    first_places: torch.Tensor
    """This holds the place at which each distinct token first stands."""
    of_place: torch.Tensor
    """This holds the number of the distinct token at each place. Padding takes the first, and is masked later."""


def share_prefixes(model: Any) -> None:
    """Adds the hooks that share prefixes to a model of transformers, with or without an adapter inside it."""
    if reads_trees(model) or getattr(model.config, "attention_dropout", None):
        return
    hooks = _Hooks(_MIN_SAVING_IF_NARROW if model.config.hidden_size < MIN_WIDTH else 0)
    model.base_model.register_forward_pre_hook(hooks.read_batch, with_kwargs=True)
    for layer in _token_wise_layers(model):
        layer.register_forward_pre_hook(hooks.gather)
        # This goes before FSDP2's hook, which must see the same output whether or not this rank found tokens to share.
        # Otherwise the ranks gather their weights in different orders in the backward pass.
        layer.register_forward_hook(hooks.scatter, prepend=True)


def _token_wise_layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Lists the outermost layers that treat each token alone, by the names that transformers gives them."""
    layers = []
    for name, child in module.named_children():
        if name in _TOKEN_WISE_NAMES or type(child).__name__.endswith("MLP"):
            layers.append(child)
        else:
            layers += _token_wise_layers(child)
    return layers


class _Hooks:
    """Gathers the distinct tokens before each token-wise layer, and scatters its output over the batch again."""

    def __init__(self, min_saving: float) -> None:
        self._min_saving = min_saving
        # It is kept until the next batch, since gradient checkpointing runs layers again in the backward pass.
        self._distinct: _DistinctTokens | None = None
        self._has_gathered = False

    def read_batch(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        tokens = args[0] if args else kwargs.get("input_ids")
        positions = kwargs.get("position_ids")
        cache = kwargs.get("past_key_values")
        is_continued = cache is not None and cache.get_seq_length() > 0
        if tokens is None or positions is None or positions.shape != tokens.shape or is_continued:
            self._distinct = None
        else:
            self._distinct = _find_distinct(tokens, positions, kwargs.get("attention_mask"), self._min_saving)

    def gather(self, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        distinct = self._distinct
        self._has_gathered = distinct is not None and len(args) == 1 and args[0].shape[:-1] == distinct.batch_shape
        if distinct and self._has_gathered:
            return (args[0].flatten(0, 1).index_select(0, distinct.first_places)[None],)
        return None

    def scatter(self, layer: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor | None:
        distinct = self._distinct
        if distinct and self._has_gathered:
            return output[0].index_select(0, distinct.of_place).unflatten(0, distinct.batch_shape)
        return None


def _find_distinct(
    tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None, min_saving: float
) -> _DistinctTokens | None:
    """Numbers the distinct tokens of a batch. Returns None if that saves no more than the share `min_saving`."""
    if mask is None:
        mask = torch.ones_like(tokens)
    # Two tokens are the same if they agree in the distinct token before them, in their position and in their id.
    numbers: dict[tuple[int | None, int, int], int] = {}
    first_places: list[int] = []
    of_place: list[int] = []
    for row in torch.stack([tokens, positions, mask], dim=-1).tolist():
        previous = None
        next_position = 0
        for token, position, is_real in row:
            if not is_real:
                of_place.append(0)
                continue
            if position != next_position:  # in a packed row, a sequence begins wherever the positions jump
                previous = None
            key = (previous, position, token)
            if key not in numbers:
                numbers[key] = len(first_places)
                first_places.append(len(of_place))
            previous = numbers[key]
            next_position = position + 1
            of_place.append(previous)
    if len(first_places) >= (1 - min_saving) * len(of_place):
        return None
    return _DistinctTokens(tokens.shape, tokens.new_tensor(first_places), tokens.new_tensor(of_place))
