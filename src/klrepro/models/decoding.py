"""Generates in batches with a transformers model.

It differs from `generate` in three ways: a prompt is read once for all its samples, finished rows leave the batch,
and each row has its own random stream, so an answer does not depend on which other requests arrived with it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, TopKLogitsWarper, TopPLogitsWarper
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from klrepro.models.token_tree import reads_trees
from klrepro.models.tree_batch import TreeBatch

GROUPED_ATTENTION = "klrepro_grouped"
"""This names an `attn_implementation` for a model that only generates."""
_PROBABILITIES_AT_ONCE = 2**18  # so that they stay in the processor's cache


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_token_ids: Collection[int]
    temperature: float = 0.0  # 0 is greedy
    top_k: int = -1
    top_p: float = 1.0


@dataclass
class Completion:
    """Holds the tokens of one answer. As in vLLM, the stop token is the last of them."""

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@torch.inference_mode()
def decode(
    model: Any, prompts: Sequence[Sequence[int]], sampling: Sampling, seeds: Sequence[Sequence[int]] | None = None
) -> list[Completion]:
    """Completes each prompt. Its random stream has the seed at its index in `seeds`, or else that index as its seed."""
    seeds = seeds or [[index] for index in range(len(prompts))]
    streams = [np.random.default_rng(seed) for seed in seeds]
    completions = [Completion() for _ in prompts]
    answers_of_prompt = defaultdict(list)
    for answer, prompt in enumerate(prompts):
        answers_of_prompt[tuple(prompt)].append(answer)
    kind = TreeBatch if reads_trees(model) else _PaddedBatch
    batch: _GrowingBatch = kind(model, answers_of_prompt, sampling.max_tokens)

    for length in range(1, sampling.max_tokens + 1):
        log_probs = _log_probs(batch.next_logits(), sampling)
        if sampling.temperature:
            chosen = _draw(log_probs, [[streams[answer] for answer in answers] for answers in batch.answers_of_row])
        else:
            chosen = log_probs.argmax(-1, keepdim=True).expand(-1, max(map(len, batch.answers_of_row)))

        unfinished = {}
        rows = zip(batch.answers_of_row, chosen.tolist(), log_probs.gather(-1, chosen).tolist(), strict=True)
        for row in rows:
            for answer, token, log_prob in zip(*row, strict=False):  # a row with fewer answers has tokens to spare
                completions[answer].token_ids.append(token)
                completions[answer].log_probs.append(log_prob)
                if token not in sampling.stop_token_ids:
                    unfinished[answer] = token
        if not unfinished or length == sampling.max_tokens:
            break
        batch.advance(unfinished)
    return completions


def cache_bytes(model: Any, tokens: int) -> int:
    """Returns the size of the key-value cache for one row of that many tokens."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * width * tokens * model.dtype.itemsize


class _GrowingBatch(Protocol):
    """The model's next inputs and its cache. It begins with one row for each distinct prompt."""

    answers_of_row: list[list[int]]

    def next_logits(self) -> torch.Tensor:
        """Reads the new tokens into the cache, and returns logits of the shape [rows, vocabulary]."""

    def advance(self, token_of_answer: Mapping[int, int]) -> None:
        """Adds a token to each of these answers, and drops the others."""


class _PaddedBatch:
    """Gives each answer a row of transformers' cache, which any model can read. Only that is on the model's device."""

    def __init__(self, model: Any, answers_of_prompt: Mapping[tuple[int, ...], list[int]], max_new_tokens: int) -> None:
        self.answers_of_row = list(answers_of_prompt.values())
        self._unfinished = list(range(sum(map(len, self.answers_of_row))))
        prompts = list(answers_of_prompt)
        width = max(len(prompt) for prompt in prompts)
        self._model = model
        self._cache = _preallocated_cache(model, width + max_new_tokens)
        # The mask is [rows, all tokens]. The tokens and their positions are [rows, tokens not yet in the cache].
        self._tokens = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self._positions = (self._mask.cumsum(-1) - 1).clamp(min=0)

    def next_logits(self) -> torch.Tensor:
        device = self._model.device
        output = self._model(
            input_ids=self._tokens.to(device),
            attention_mask=self._mask.to(device),
            position_ids=self._positions.to(device),
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1].float().cpu()

    def advance(self, token_of_answer: Mapping[int, int]) -> None:
        places = [place for place, answer in enumerate(self._unfinished) if answer in token_of_answer]
        self._unfinished = [self._unfinished[place] for place in _with_fewest_moves(places)]
        row_of_answer = {answer: row for row, answers in enumerate(self.answers_of_row) for answer in answers}
        rows = [row_of_answer[answer] for answer in self._unfinished]
        if rows != list(range(len(self.answers_of_row))):
            self._cache.batch_select_indices(torch.tensor(rows))
        self.answers_of_row = [[answer] for answer in self._unfinished]
        self._tokens = torch.tensor([[token_of_answer[answer]] for answer in self._unfinished])
        self._positions = self._positions[rows, -1:] + 1
        self._mask = torch.nn.functional.pad(self._mask[rows], (0, 1), value=1)


def _with_fewest_moves(rows: list[int]) -> list[int]:
    """Orders the rows so that the last ones fill the gaps that finished rows have left, and all others stay put."""
    kept = set(rows)
    beyond_the_end = [row for row in rows if row >= len(rows)]
    return [row if row in kept else beyond_the_end.pop() for row in range(len(rows))]


def _log_probs(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if sampling.temperature:
        logits = logits / sampling.temperature
        if sampling.top_k > 0:
            logits = TopKLogitsWarper(sampling.top_k)(None, logits)
        if sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    return logits.log_softmax(-1)


def _draw(log_probs: torch.Tensor, streams_of_row: Sequence[Sequence[np.random.Generator]]) -> torch.Tensor:
    """Draws one token from each of a row's streams, with one number from that stream."""
    numbers = np.zeros((len(log_probs), max(map(len, streams_of_row))))
    for row, streams in enumerate(streams_of_row):
        numbers[row, : len(streams)] = [stream.random() for stream in streams]
    vocabulary = log_probs.shape[-1]
    at_once = max(1, _PROBABILITIES_AT_ONCE // vocabulary)
    tokens = []
    for rows, their_numbers in zip(log_probs.split(at_once), torch.from_numpy(numbers).split(at_once), strict=True):
        cumulative = rows.double().exp_().cumsum_(-1)
        tokens.append(torch.searchsorted(cumulative, their_numbers * cumulative[:, -1:], right=True))
    # The clamp matters only when weights have become NaN: the run then gets nonsense, as on a GPU, and not a crash.
    return torch.cat(tokens).clamp(max=vocabulary - 1)


def _preallocated_cache(model: Any, capacity: int) -> Any:
    cache = DynamicCache(config=model.config)
    cache.layers = [_PreallocatedLayer(capacity) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _PreallocatedLayer(DynamicLayer):
    """Writes each token into a preallocated buffer. transformers copies the whole layer to append one."""

    # Both are [rows, heads, tokens, width], and are views of the filled part of their buffer.
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffers: list[torch.Tensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._buffers:
            self.lazy_initialization(keys, values)
            self._buffers = [self._buffer_for(keys), self._buffer_for(values)]
        start = self.get_seq_length()
        end = start + keys.shape[2]
        key_buffer, value_buffer = self._buffers
        key_buffer[:, :, start:end] = keys
        value_buffer[:, :, start:end] = values
        self.keys = key_buffer[:, :, :end]
        self.values = value_buffer[:, :, :end]
        return self.keys, self.values

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Copies only the rows that move, since those of a large model are gigabytes."""
        rows = len(indices)
        if rows > len(self.keys):
            self._buffers = []
            self.update(self.keys[indices], self.values[indices])
            return
        moved = (indices != torch.arange(rows)).nonzero()[:, 0]
        for filled in (self.keys, self.values):
            filled[moved] = filled[indices[moved]]
        self._buffers = [buffer[:rows] for buffer in self._buffers]
        self.keys = self.keys[:rows]
        self.values = self.values[:rows]

    def _buffer_for(self, states: torch.Tensor) -> torch.Tensor:
        rows, heads, _, width = states.shape
        return states.new_empty(rows, heads, self._capacity, width)


def _grouped_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Computes attention without repeating the cache for every query head that shares it.

    transformers repeats it whenever there is a padding mask. For a single new token, those heads can stand in as the
    query's positions instead.
    """
    rows, heads, new_tokens, width = query.shape
    if new_tokens > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(GROUPED_ATTENTION, _grouped_attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, sdpa_mask)
