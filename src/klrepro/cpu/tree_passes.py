"""Has verl's engines pass a micro-batch through the model as a tree of its distinct tokens.

The output layer and the softmax get only the tokens from which an answer's are predicted. verl reads no others.
"""

from dataclasses import dataclass
from typing import Any

import torch
from verl.utils import tensordict_utils, torch_functional

from klrepro.models.token_tree import TokenTree, model_inputs, reads_trees


@dataclass(frozen=True)
class _AnswerTokens:
    """Where a micro-batch's answers are predicted. A place is an index into its sequences, laid end to end."""

    nodes: torch.Tensor
    """The distinct nodes of the tree that predict a token of an answer."""
    places: torch.Tensor
    node_of_place: torch.Tensor
    """For each of `places`, an index into `nodes`."""
    sequences: torch.Tensor

    @property
    def tokens(self) -> torch.Tensor:
        return self.sequences.values()[self.places + 1]

    def as_sequences(self, by_place: torch.Tensor) -> torch.Tensor:
        """One value for each token of each sequence, as verl wants it. Those outside `places` are 0."""
        values = by_place.new_zeros(len(self.sequences.values())).index_copy(0, self.places, by_place)
        return torch.nested.nested_tensor_from_jagged(values, self.sequences.offsets())


class _TreePasses:
    """An engine's mixin. Whatever a tree cannot serve goes verl's own way."""

    module: Any

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], Any]:
        if not (reads_trees(self.module) and _is_plain(micro_batch)):
            return super().prepare_model_inputs(micro_batch)  # type: ignore[misc]
        tree, answers = _tree_of(micro_batch)
        return model_inputs(tree.tokens, tree.positions, tree) | self.further_inputs(answers), answers

    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        if not isinstance(output_args, _AnswerTokens):
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)  # type: ignore[misc]
        by_place = self.outputs_by_place(output.logits[0], output_args, micro_batch)
        return {name: output_args.as_sequences(values) for name, values in by_place.items()}

    def further_inputs(self, answers: _AnswerTokens) -> dict[str, torch.Tensor]:
        return {}

    def outputs_by_place(self, logits: torch.Tensor, answers: _AnswerTokens, batch: Any) -> dict[str, torch.Tensor]:
        raise NotImplementedError


class PolicyTreePasses(_TreePasses):
    def further_inputs(self, answers: _AnswerTokens) -> dict[str, torch.Tensor]:
        return {"logits_to_keep": answers.nodes}

    def outputs_by_place(self, logits: torch.Tensor, answers: _AnswerTokens, batch: Any) -> dict[str, torch.Tensor]:
        temperature = batch["temperature"]
        logits = logits.float()
        if temperature != 1:
            logits = logits / temperature
        log_probs = logits.log_softmax(-1)
        # Indexing by two tensors would add up the gradients of a repeated token in an order that varies.
        chosen = answers.node_of_place * logits.shape[-1] + answers.tokens
        outputs = {"log_probs": log_probs.flatten().index_select(0, chosen)}
        if _asks_for(batch, "calculate_entropy"):
            entropy = -(logits.softmax(-1) * log_probs).sum(-1)
            outputs["entropy"] = entropy.index_select(0, answers.node_of_place)
        if _asks_for(batch, "calculate_sum_pi_squared"):
            squares = torch_functional.calculate_sum_pi_squared_from_logits(logits)
            outputs["sum_pi_squared"] = squares.index_select(0, answers.node_of_place)
        return outputs


class ValueTreePasses(_TreePasses):
    def outputs_by_place(self, logits: torch.Tensor, answers: _AnswerTokens, batch: Any) -> dict[str, torch.Tensor]:
        return {"values": logits[:, 0].index_select(0, answers.nodes[answers.node_of_place])}


def _tree_of(micro_batch: Any) -> tuple[TokenTree, _AnswerTokens]:
    sequences = micro_batch["input_ids"]
    tokens = sequences.values().tolist()
    starts = sequences.offsets()[:-1].tolist()
    ends = (sequences.offsets()[1:] - 1).tolist()  # nothing is predicted from a sequence's last token
    tree = TokenTree([tokens[start:end] for start, end in zip(starts, ends, strict=True)])
    places = []
    nodes = []
    answer_lengths = micro_batch["loss_mask"].offsets().diff().tolist()
    for path, end, answer_length in zip(tree.paths, ends, answer_lengths, strict=True):
        count = min(answer_length, len(path))
        places.append(torch.arange(end - count, end))
        nodes.append(path[len(path) - count :])
    distinct_nodes, node_of_place = torch.cat(nodes).unique(return_inverse=True)
    return tree, _AnswerTokens(distinct_nodes, torch.cat(places), node_of_place, sequences)


def _is_plain(micro_batch: Any) -> bool:
    has_one_temperature = not isinstance(micro_batch["temperature"], torch.Tensor)
    return (
        has_one_temperature
        and micro_batch["loss_mask"].is_nested
        and not _asks_for(micro_batch, "distillation_use_topk")
    )


def _asks_for(micro_batch: Any, option: str) -> bool:
    return bool(tensordict_utils.get_non_tensor_data(micro_batch, option, default=False))
