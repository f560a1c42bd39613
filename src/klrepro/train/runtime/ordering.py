"""Gives a batch's samples an order and seeds of their own. In verl both follow from the order in which they arrive."""

from collections.abc import Mapping, Sequence
from typing import Any

from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.utils import tensordict_utils

from klrepro.generation.turns import Turn, deal
from klrepro.train.supervisor.trainer_settings import settings_in
from klrepro.util.digests import digest_of_value

_FIRST_TURN, _ROUND = "first_turn", "round"


class Ordering:
    """For an agent loop manager."""

    config: Any
    uids: Sequence[str] = ()
    """Of the prompts that were sent last, in the data loader's order."""
    _step, _round = None, 0

    def generate_sequences(self, prompts: Any) -> None:
        self.uids = list(prompts["uid"])
        if "validate" not in prompts:  # the group filter sends more in a step, and a problem may then come twice
            step = tensordict_utils.get(prompts, "global_steps")
            self._step, self._round = step, self._round + 1 if step == self._step else 0
            if self._round:
                tensordict_utils.assign_non_tensor_stack(prompts, _ROUND, [self._round] * len(prompts))
        if settings_in(self.config).takes_turns:
            rollout = self.config.actor_rollout_ref.rollout
            samples = rollout.val_kwargs.n if "validate" in prompts else rollout.n
            ranks = self.config.trainer.n_gpus_per_node * self.config.trainer.nnodes
            replicas = ranks // (
                rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
            )
            turns = [turn._asdict() for turn in deal(len(prompts), samples, replicas)]
            tensordict_utils.assign_non_tensor_stack(prompts, _FIRST_TURN, turns)
        super().generate_sequences(prompts)  # type: ignore[misc]


class OrderedRollouts(Ordering, AgentLoopManagerTQ):
    """verl's agent loops, one for each sample."""


def sample_settings(run_seed: int, row: Mapping[str, Any]) -> dict[str, Any]:
    """What one sample adds to the sampling parameters. `row` is what verl gives an agent loop."""
    if "session_id" not in row:  # only verl's V1 trainer numbers a prompt's samples
        return {}
    sample = int(row["session_id"])
    identity = [run_seed, int(row["global_steps"]), row["extra_info"]["id"], sample]
    identity += [int(row[_ROUND])] if _ROUND in row else []
    settings: dict[str, Any] = {"seed": int(digest_of_value(identity)[:15], 16)}
    if _FIRST_TURN in row:
        first = Turn(**row[_FIRST_TURN])
        settings["extra_args"] = first._replace(place=first.place + sample)._asdict()
    return settings


def by_prompt_and_sample(keys: Sequence[str], uids: Sequence[str]) -> list[int]:
    """The order for verl's keys, which read uid_sample_output."""
    places, parts = {uid: place for place, uid in enumerate(uids)}, [key.split("_") for key in keys]
    return sorted(range(len(keys)), key=lambda row: (places[parts[row][0]], *map(int, parts[row][1:])))
