"""A batch of answers that are being generated, in which nothing is computed or cached twice. It is for the CPU.

The cache has three parts: the tokens with which all prompts begin, the rest of each prompt, and each row's answer so
far. The samples of a prompt share a row for as long as they draw the same tokens.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from klrepro.models.token_tree import TokenTree, model_inputs, shared_length

_MIN_SHARE_IN_USE = 0.75  # of the cached prompts; below it, those whose answers have all ended are dropped


class TreeBatch:
    def __init__(self, model: Any, answers_of_prompt: Mapping[tuple[int, ...], list[int]], max_new_tokens: int) -> None:
        self.answers_of_row = list(answers_of_prompt.values())
        self._model = model
        self._prompts = [list(prompt) for prompt in answers_of_prompt]
        self._cache = _TreeCache(self._prompts, sum(map(len, self.answers_of_row)), max_new_tokens)
        self._tokens: torch.Tensor | None = None
        self._positions = torch.tensor([len(prompt) - 1 for prompt in self._prompts])

    def next_logits(self) -> torch.Tensor:
        if self._tokens is None:
            tree = self._cache.tree
            inputs = model_inputs(tree.tokens, tree.positions, _PromptReading(self._cache))
            inputs["logits_to_keep"] = torch.stack([path[-1] for path in tree.paths])
        else:
            inputs = model_inputs(self._tokens, self._positions, self._cache)
        return self._model(**inputs, use_cache=False).logits[0].float()

    def advance(self, token_of_answer: Mapping[int, int]) -> None:
        branches = []
        for row, answers in enumerate(self.answers_of_row):
            answers_of_token = defaultdict(list)
            for answer in answers:
                if answer in token_of_answer:
                    answers_of_token[token_of_answer[answer]].append(answer)
            branches += [_Branch(row, token, its_answers) for token, its_answers in answers_of_token.items()]
        branches = _with_fewest_moves(branches)
        parents = torch.tensor([branch.parent for branch in branches])
        self.answers_of_row = [branch.answers for branch in branches]
        self._tokens = torch.tensor([branch.token for branch in branches])
        self._positions = self._positions[parents] + 1
        self._cache.branch(parents)


class _Branch(NamedTuple):
    """A row of the next step."""

    parent: int
    token: int
    answers: list[int]


def _with_fewest_moves(branches: list[_Branch]) -> list[_Branch]:
    """Leaves one branch of each row in that row's place, since to move a row is to copy its cache."""
    staying = {branch.parent: branch for branch in branches if branch.parent < len(branches)}
    moving = [branch for branch in branches if staying.get(branch.parent) is not branch]
    return [staying[row] if row in staying else moving.pop() for row in range(len(branches))]


class _PartialAttention(NamedTuple):
    """Attention over one part of the cache."""

    output: torch.Tensor
    """[rows, key heads, queries of a key head, width]"""
    log_weight: torch.Tensor
    """The logarithm of the softmax's denominator, by which the parts are weighed against each other."""


def _attend_in_part(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, mask: torch.Tensor | None = None
) -> _PartialAttention:
    # This is the kernel of scaled_dot_product_attention, which does not hand on the denominator.
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return _PartialAttention(*attend(query, keys, values, attn_mask=mask, scale=scale))


class _SharedPart:
    """Tokens of the prompts. Each group of rows has its own, and reads them in one product."""

    def __init__(self, nodes_of_group: Sequence[torch.Tensor], group_of_row: torch.Tensor) -> None:
        self._nodes = torch.nn.utils.rnn.pad_sequence(list(nodes_of_group), batch_first=True)
        lengths = torch.tensor([len(nodes) for nodes in nodes_of_group])
        is_padding = torch.arange(self._nodes.shape[1]) >= lengths[:, None]
        self._mask = torch.where(is_padding, -torch.inf, 0.0)[:, None, None]
        self._group_of_row = group_of_row
        self._layers: list[list[torch.Tensor]] = []

    def store(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """Takes its tokens from the next layer's keys and values of the tree."""
        self._layers.append([states[0][:, self._nodes].transpose(0, 1).contiguous() for states in (key, value)])

    def branch(self, parents: torch.Tensor) -> None:
        groups = self._group_of_row[parents]
        in_use, renumbered = groups.unique(return_inverse=True)
        if len(in_use) < _MIN_SHARE_IN_USE * len(self._mask):
            groups = renumbered
            self._mask = self._mask[in_use]
            for layer in self._layers:
                layer[:] = [states[in_use] for states in layer]
        self._group_of_row = groups

        # The rows are laid out as [groups, slots]. A slot that is left over holds row 0, and is not read back.
        is_in_group = torch.nn.functional.one_hot(groups, len(self._mask))
        self._slot_of_row = (is_in_group.cumsum(0) * is_in_group).sum(1) - 1
        self._row_in_slot = groups.new_zeros(len(self._mask), int(self._slot_of_row.max()) + 1)
        self._row_in_slot[groups, self._slot_of_row] = torch.arange(len(groups))

    def attend(self, layer: Any, query: torch.Tensor) -> _PartialAttention:
        keys, values = self._layers[layer.layer_idx]
        by_group = query[self._row_in_slot].transpose(1, 2).flatten(2, 3)
        attention = _attend_in_part(by_group, keys, values, layer.scaling, self._mask.to(query.dtype))
        by_slot = (tensor.unflatten(2, (-1, query.shape[2])) for tensor in attention)
        return _PartialAttention(*(tensor[self._group_of_row, :, self._slot_of_row] for tensor in by_slot))


class _AnswerPart:
    """Each row's own tokens, in buffers of the shape [rows, key heads, tokens, width]."""

    def __init__(self, most_rows: int, most_tokens: int) -> None:
        self._most_rows = most_rows
        self._most_tokens = most_tokens
        self._length = 0
        self._layers: list[list[torch.Tensor]] = []

    def allocate(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """Makes the next layer's buffers. They take memory only as they are filled."""
        _, heads, _, width = key.shape
        self._layers.append([like.new_empty(self._most_rows, heads, self._most_tokens, width) for like in (key, value)])

    def branch(self, parents: torch.Tensor) -> None:
        moved = (parents != torch.arange(len(parents))).nonzero()[:, 0]
        if len(moved) and self._length:
            sources = parents[moved]
            for layer in self._layers:
                for buffer in layer:
                    buffer[moved, :, : self._length] = buffer[sources, :, : self._length]
        self._length += 1

    def attend(self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> _PartialAttention:
        keys, values = (buffer[: len(query), :, : self._length] for buffer in self._layers[layer.layer_idx])
        keys[:, :, -1] = key[0].transpose(0, 1)
        values[:, :, -1] = value[0].transpose(0, 1)
        return _attend_in_part(query, keys, values, layer.scaling)


class _TreeCache:
    """The keys and values of a batch. As the model's attention, it gives each row's new token its whole sequence."""

    def __init__(self, prompts: Sequence[list[int]], most_rows: int, max_new_tokens: int) -> None:
        self.tree = TokenTree(prompts)
        paths = self.tree.paths
        common = min(shared_length(prompts), min(map(len, prompts)) - 1)  # no prompt's own part may be empty
        rows = torch.arange(len(prompts))
        self.shared_parts = [_SharedPart([path[common:] for path in paths], rows)]
        if common:
            self.shared_parts.append(_SharedPart([paths[0][:common]], torch.zeros_like(rows)))
        self.answer_part = _AnswerPart(most_rows, max_new_tokens)

    def branch(self, parents: torch.Tensor) -> None:
        """Makes room for the next token of each new row. `parents` holds the row that each continues."""
        for part in self.shared_parts:
            part.branch(parents)
        self.answer_part.branch(parents)

    def attend(self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        # The query heads that share a key head stand in as its query's positions.
        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).contiguous()
        parts = [part.attend(layer, query) for part in self.shared_parts]
        parts.append(self.answer_part.attend(layer, query, key, value))
        weights = torch.stack([part.log_weight for part in parts]).softmax(0)
        output = (torch.stack([part.output for part in parts]) * weights[..., None]).sum(0)
        return output.flatten(1, 2)[None].to(query.dtype)


class _PromptReading:
    """The model's attention while it reads the prompts. It fills the cache on the way."""

    def __init__(self, cache: _TreeCache) -> None:
        self._cache = cache

    def attend(self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        for part in self._cache.shared_parts:
            part.store(key, value)
        self._cache.answer_part.allocate(key, value)
        return self._cache.tree.attend(layer, query, key, value)
