"""verl's single-turn loop, with stop tokens, a finish reason, and a fixed order and seed for each sample."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.utils import tensordict_utils

from klrepro.models.tokenizer import chat_token_ids
from klrepro.tasks.graders.base import Ending
from klrepro.util.files import digest_of_value
from klrepro.verl.runtime.rewarder import GeneratedAnswer, Rewarder
from klrepro.verl.trainer_settings import settings_in
from klrepro.verl.turns import SamplingSettings, Turn, deal

_FIRST_TURN = "first_turn"
_ROUND = "round"
_MULTIMODAL = ("multi_modal_data", "mm_processor_kwargs", "mm_processor_output")


class Ordering:
    """A mixin that gives a batch's samples an order of their own. In verl they keep the order in which they arrive."""

    config: Any
    uids: Sequence[str] = ()
    """The ids of the prompts that were sent last, in the data loader's order."""
    _step: int | None = None
    _round = 0

    def generate_sequences(self, prompts: Any) -> None:
        self.uids = list(prompts["uid"])
        if "validate" not in prompts:
            self._number_the_round(prompts)
        if settings_in(self.config).takes_turns:
            self._deal_turns(prompts)
        super().generate_sequences(prompts)  # type: ignore[misc]

    def _number_the_round(self, prompts: Any) -> None:
        """The group filter sends further rounds in a step. A problem may then come twice, and needs other seeds."""
        step = tensordict_utils.get(prompts, "global_steps")
        self._round = self._round + 1 if step == self._step else 0
        self._step = step
        if self._round:
            tensordict_utils.assign_non_tensor_stack(prompts, _ROUND, [self._round] * len(prompts))

    def _deal_turns(self, prompts: Any) -> None:
        rollout = self.config.actor_rollout_ref.rollout
        samples = rollout.val_kwargs.n if "validate" in prompts else rollout.n
        ranks = self.config.trainer.n_gpus_per_node * self.config.trainer.nnodes
        ranks_a_replica = (
            rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
        )
        turns = [turn._asdict() for turn in deal(len(prompts), samples, ranks // ranks_a_replica)]
        tensordict_utils.assign_non_tensor_stack(prompts, _FIRST_TURN, turns)


class OrderedRollouts(Ordering, AgentLoopManagerTQ):
    """verl's agent loops, one for each sample."""


def sample_settings(run_seed: int, row: Mapping[str, Any]) -> SamplingSettings:
    """What one sample adds to the sampling parameters. `row` is what verl gives an agent loop."""
    if "session_id" not in row:  # only verl's V1 trainer numbers a prompt's samples
        return {}
    sample = int(row["session_id"])
    identity = [run_seed, int(row["global_steps"]), row["extra_info"]["id"], sample]
    if _ROUND in row:
        identity.append(int(row[_ROUND]))
    settings: SamplingSettings = {"seed": int(digest_of_value(identity)[:15], 16)}
    if _FIRST_TURN in row:
        first = Turn(**row[_FIRST_TURN])
        settings["extra_args"] = first._replace(place=first.place + sample)._asdict()
    return settings


def by_prompt_and_sample(keys: Sequence[str], uids: Sequence[str]) -> list[int]:
    """The order for verl's keys, which read uid_sample_output."""
    places = {uid: place for place, uid in enumerate(uids)}
    parts = [key.split("_") for key in keys]
    return sorted(range(len(keys)), key=lambda row: (places[parts[row][0]], *map(int, parts[row][1:])))


class StoppingAgentLoop(SingleTurnAgentLoop):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # verl's token builder for a model's type serves later turns. Qwen's fails on DeepSeek's distilled Qwen models.
        super().__init__(*args, **kwargs | {"hf_model_type": None})

    async def ct_build_initial_tokens(self, messages: list[dict[str, str]], **_: Any) -> list[int]:
        return chat_token_ids(self.tokenizer, [messages], settings_in(self.config).template_arguments)[0]

    async def run(self, sampling_params: SamplingSettings, **kwargs: Any) -> Any:
        settings = settings_in(self.config)
        stop_ids = settings.stop_token_ids
        ours: SamplingSettings = {"stop_token_ids": stop_ids} | sample_settings(self.rollout_config.seed, kwargs)
        output = await super().run(sampling_params | ours, **kwargs)
        ending = ending_of(output.response_ids, stop_ids, self.response_length)
        output.extra_fields.update(ending._asdict())
        if settings.rewards_in_loop:  # verl then skips a round trip to its reward workers
            rewarder = Rewarder(self.config, self.tokenizer)
            scored = await rewarder.score_one(
                GeneratedAnswer(kwargs, output.prompt_ids, output.response_ids, ours.get("seed", 0), ending)
            )
            output.reward_score = scored.reward
            output.extra_fields.update(scored.extra_fields)
        output.model_fields_set.difference_update(_MULTIMODAL)  # or verl stores them, empty, with every sample
        return output


def ending_of(token_ids: Sequence[int], stop_ids: Collection[int], max_tokens: int) -> Ending:
    if token_ids and token_ids[-1] in stop_ids:
        return Ending(len(token_ids), "stop")
    if len(token_ids) >= max_tokens:
        return Ending(len(token_ids), "length")
    # verl would pass an aborted request on as an ordinary answer. Raising marks the rollout as failed.
    raise RuntimeError(f"generation was aborted after {len(token_ids)} of {max_tokens} tokens")
