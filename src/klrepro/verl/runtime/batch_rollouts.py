"""Single-turn rollouts a batch at a time, in the place of verl's agent loop manager.

For every sample, verl builds an agent loop, makes three Ray calls and writes to its queue. This makes one call to each
replica and one write for its answers, and gives the trainer the same rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import ray
import torch
import transfer_queue as tq
from tensordict import NonTensorStack, TensorDict
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig

from klrepro.models.tokenizer import chat_token_ids
from klrepro.util.errors import KlreproError
from klrepro.verl.runtime.agent_loop import Ordering, ending_of, sample_settings
from klrepro.verl.runtime.rewarder import GeneratedAnswer, Rewarder
from klrepro.verl.trainer_settings import settings_in
from klrepro.verl.turns import SamplingSettings

_FOR_EVALUATION = ("data_source", "extra_info", "reward_model")


@dataclass(frozen=True)
class _Sample:
    row: Mapping[str, Any]
    prompt_ids: list[int]
    sampling: SamplingSettings


class _Batches:
    def __init__(self, config: Any, servers: Sequence[Any]) -> None:
        self.config = config
        self.servers = servers
        self.rollout = config.actor_rollout_ref.rollout
        self.stop_ids = settings_in(config).stop_token_ids
        model: HFModelConfig = omega_conf_to_dataclass(config.actor_rollout_ref.model)
        self.rewarder = Rewarder(config, model.tokenizer)
        self.tokenizer = model.tokenizer
        self.template_arguments = settings_in(config).template_arguments
        self.awaited: dict[Any, list[_Sample]] = {}

    def generate_sequences(self, prompts: Any) -> None:
        """Sends the prompts off and returns at once, as verl's method does. `collect` brings the answers."""
        settings = self.rollout.val_kwargs if "validate" in prompts else self.rollout
        sampling = {name: settings[name] for name in ("temperature", "top_p", "top_k")}
        sampling |= {"repetition_penalty": 1.0, "logprobs": self.rollout.calculate_log_probs}
        sampling |= {"stop_token_ids": self.stop_ids}
        rows = _rows(prompts)
        numbers = range(settings.n)
        seed = self.rollout.seed
        for replica, server in enumerate(self.servers):
            share = []
            for row in rows[replica :: len(self.servers)]:  # a prompt's samples stay together, to share its cache
                (prompt_ids,) = chat_token_ids(self.tokenizer, [list(row["raw_prompt"])], self.template_arguments)
                for sample in (row | {"session_id": number} for number in numbers):
                    share.append(_Sample(sample, prompt_ids, sampling | sample_settings(seed, sample)))
            requests = [
                {"request_id": uuid4().hex, "prompt_ids": sample.prompt_ids, "sampling_params": sample.sampling}
                for sample in share
            ]
            if requests:
                self.awaited[server.generate_batch.remote(requests)] = share

    def collect(self) -> None:
        """Waits for every replica, and puts its answers in verl's queue while the others still generate."""
        while self.awaited:
            (ready,), _ = ray.wait(list(self.awaited))
            try:
                outputs = ray.get(ready)
            except ray.exceptions.RayActorError as error:
                raise KlreproError("A rollout worker died, so its batch cannot be completed.") from error
            self._store(self.awaited.pop(ready), outputs)

    def _store(self, samples: Sequence[_Sample], outputs: Sequence[Any]) -> None:
        step = samples[0].row["global_steps"]
        partition = "val" if "validate" in samples[0].row else "train"
        limit = self.rollout.response_length
        try:
            endings = [ending_of(output.token_ids, self.stop_ids, limit) for output in outputs]
        except RuntimeError as error:
            stage = "The evaluation is not whole" if partition == "val" else "No update was made"
            raise KlreproError(f"A rollout failed at step {step}: {error}. {stage}.") from error
        scores = self.rewarder.score_all(
            [
                GeneratedAnswer(each.row, each.prompt_ids, output.token_ids, each.sampling["seed"], ending)
                for each, output, ending in zip(samples, outputs, endings, strict=True)
            ]
        )
        rewards = [scored.reward for scored in scores]
        others = {name: [sample.row[name] for sample in samples] for name in ("uid", *_FOR_EVALUATION)}
        others["extra_fields"] = [
            ending._asdict() | scored.extra_fields for ending, scored in zip(endings, scores, strict=True)
        ]
        if partition == "train":
            others = {name: others[name] for name in self._training_columns()}
        fields = _tensors(samples, outputs, rewards) | {
            name: NonTensorStack(*column) for name, column in others.items()
        }
        tq.kv_batch_put(
            keys=[f"{sample.row['uid']}_{sample.row['session_id']}_0" for sample in samples],
            fields=TensorDict(fields, batch_size=[len(samples)]),
            tags=[_tag(sample, output) for sample, output in zip(samples, outputs, strict=True)],
            partition_id=partition,
        )
        uids = list(dict.fromkeys(others["uid"]))
        tq.kv_batch_put(keys=uids, partition_id=partition, tags=[{"status": "finished"} for _ in uids])

    def _training_columns(self) -> list[str]:
        columns = ["uid"]
        if self.config.algorithm.filter_groups.enable or self.rewarder.has_own_reward or self.rewarder.can_time_out:
            columns.append("extra_fields")
        if self.config.trainer.rollout_data_dir:
            columns.append("reward_model")
        return columns


class BatchRollouts(Ordering, _Batches):
    agent_loop_workers = ()


def _rows(prompts: Any) -> list[dict[str, Any]]:
    columns = {name: tensordict_utils.get(prompts, name) for name in prompts.keys()}  # noqa: SIM118
    shared = {name: columns.pop(name) for name in ("global_steps", "validate") if name in columns}
    return [shared | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _tensors(samples: Sequence[_Sample], outputs: Sequence[Any], rewards: Sequence[float]) -> dict[str, torch.Tensor]:
    prompts = [sample.prompt_ids for sample in samples]
    answers = [list(output.token_ids) for output in outputs]
    whole = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    scores = [[0.0] * (len(answer) - 1) + [reward] for answer, reward in zip(answers, rewards, strict=True)]
    mask = _jagged([[1] * len(answer) for answer in answers])
    columns = {
        "prompts": _jagged(prompts),
        "responses": _jagged(answers),
        "input_ids": _jagged(whole),
        "position_ids": _jagged([range(len(tokens)) for tokens in whole]),
        "response_mask": mask,
        "loss_mask": mask,
        "rm_scores": _jagged(scores, torch.float32),
        "num_turns": torch.full([len(samples)], 2),
    }
    if outputs[0].log_probs:
        columns["rollout_log_probs"] = _jagged([output.log_probs for output in outputs], torch.float32)
    return columns


def _jagged(rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.int64) -> torch.Tensor:
    offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(
        torch.tensor([value for row in rows for value in row], dtype=dtype), offsets
    )


def _tag(sample: _Sample, output: Any) -> dict[str, str | int]:
    prompt = len(sample.prompt_ids)
    answer = len(output.token_ids)
    weights = output.extra_fields["global_steps"]
    lengths = {"prompt_len": prompt, "response_len": answer, "seq_len": prompt + answer}
    steps = {"global_steps": sample.row["global_steps"], "min_global_steps": weights, "max_global_steps": weights}
    return {"status": "success", **lengths, **steps}
