"""verl's single-turn loop, with stop tokens, a finish reason and a seed for each sample. verl has settings for none."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from klrepro.recipe.reward_terms import Term, parse_reward
from klrepro.tasks.rewards import REWARDS, Sample, total_reward
from klrepro.train.runtime.ordering import sample_settings
from klrepro.train.supervisor.launch import REWARD_FILE
from klrepro.train.supervisor.trainer_settings import settings_in

_MULTIMODAL = ("multi_modal_data", "mm_processor_kwargs", "mm_processor_output")


class StoppingAgentLoop(SingleTurnAgentLoop):
    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        settings = settings_in(self.config)
        stop_ids = settings.stop_token_ids
        ours: dict[str, Any] = {"stop_token_ids": stop_ids} | sample_settings(self.rollout_config.seed, kwargs)
        output = await super().run(sampling_params | ours, **kwargs)
        output.extra_fields["finish_reason"] = finish_reason(output.response_ids, stop_ids, self.response_length)
        if settings.rewards_in_loop:  # verl then skips a round trip to its reward workers
            rewarder = Rewarder(self.config, self.tokenizer)
            output.reward_score, accuracy = await rewarder.score(kwargs, output.response_ids, ours.get("seed", 0))
            output.extra_fields["reward_extra_info"] = {"acc": accuracy}
        output.model_fields_set.difference_update(_MULTIMODAL)  # or verl stores them, empty, with every sample
        return output


class Rewarder:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        settings = settings_in(config)
        self._terms, self._format_score = _reward_terms(settings.folder), settings.format_score
        self._tokenizer = tokenizer

    async def score(self, row: Mapping[str, Any], token_ids: Sequence[int], seed: int) -> tuple[float, float]:
        """The reward, and the strict score. `row` is what verl gives an agent loop."""
        text = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        gold, prompt = row["reward_model"]["ground_truth"], row["raw_prompt"][-1]["content"]
        sample = Sample(text, gold, prompt, row["extra_info"]["id"], row["data_source"], seed)
        return await total_reward(self._terms, sample, self._format_score), float(REWARDS["strict"](sample))


@cache
def _reward_terms(folder: Path) -> list[Term]:
    return parse_reward((folder / REWARD_FILE).read_text(encoding="utf-8"))


def finish_reason(token_ids: Sequence[int], stop_ids: Collection[int], max_tokens: int) -> str:
    if token_ids and token_ids[-1] in stop_ids:
        return "stop"
    if len(token_ids) >= max_tokens:
        return "length"
    # verl would pass an aborted request on as an ordinary answer. Raising marks the rollout as failed.
    raise RuntimeError(f"generation was aborted after {len(token_ids)} of {max_tokens} tokens")
