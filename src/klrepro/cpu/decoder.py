"""Our decoder as a rollout backend of verl, on any device: its server, its replica, its weight sync and its router."""

import asyncio
import itertools
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from transformers import AutoModelForCausalLM
from verl.plugin.platform import get_platform
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from klrepro.machine.processes import release_free_memory
from klrepro.models.decoding import GROUPED_ATTENTION, Completion, Sampling, cache_bytes, decode
from klrepro.models.frozen import load_adapter_weights, load_frozen
from klrepro.models.token_tree import allow_trees
from klrepro.util.files import JsonObject
from klrepro.verl.config.backends import MAX_DECODER_CACHE_BYTES
from klrepro.verl.runtime.private import set_server
from klrepro.verl.turns import BatchServing, Gathering, SamplingSettings, Turn

_QUIET_SECONDS = 0.05  # a batch starts once no request has come for this long
_MAX_WAITING_REQUESTS = 100_000


@dataclass
class _Request:
    prompt: list[int]
    sampling: Sampling
    seed: list[int]
    completion: asyncio.Future[Completion]


class GenerationServer(BatchServing):
    """Takes vLLM's place: gathers verl's single requests into batches, and decodes them with transformers."""

    def __init__(self, model_folder: str, config: Any, device: str = "cpu") -> None:
        self._folder = model_folder
        self._dtype = getattr(config, "dtype", "float32")
        self._device = device
        self._adapter_config: JsonObject | None = None
        self._config = config
        self._step: int | None = None
        self._samples_drawn: Counter[int] = Counter()
        self._gathering: Gathering[_Request] = Gathering()
        self._waiting: list[_Request] = []
        self._expects_more = True  # a share that was dealt in turns is known to be whole
        self._worker: asyncio.Task[None] | None = None

    @cached_property
    def _model(self) -> Any:
        """The model. It is loaded at the first weight sync, which says whether there is an adapter."""
        if self._adapter_config:
            return load_frozen(self._folder, self._dtype, self._adapter_config, self._device)
        dtype = getattr(torch, self._dtype)
        model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=dtype, attn_implementation=GROUPED_ATTENTION)
        if self._device == "cpu":
            allow_trees(model)
        return model.to(self._device)

    async def load_weights(
        self, weights: dict[str, np.ndarray], step: int | None, adapter_config: JsonObject | None = None
    ) -> None:
        self._adapter_config = adapter_config
        tensors = {name: torch.tensor(array) for name, array in weights.items()}
        if adapter_config:
            load_adapter_weights(self._model, tensors)
        else:
            self._model.load_state_dict(tensors)
        self._step = step
        self._samples_drawn.clear()

    async def generate(self, prompt_ids: list[int], sampling_params: SamplingSettings, **_: Any) -> Any:
        sampling = Sampling(
            max_tokens=self._config.response_length,
            stop_token_ids=tuple(sampling_params.get("stop_token_ids", [self._model.config.eos_token_id])),
            **{name: sampling_params[name] for name in ("temperature", "top_k", "top_p")},
        )
        seed = [sampling_params["seed"]] if "seed" in sampling_params else self._seed_for(prompt_ids)
        request = _Request(prompt_ids, sampling, seed, asyncio.Future())
        turn = Turn.among(sampling_params.get("extra_args"))
        if turn:
            self._waiting += self._gathering.add(request, turn)
        else:
            self._waiting.append(request)
        self._expects_more = not turn
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._serve())
        completion = await request.completion
        return TokenOutput(
            token_ids=completion.token_ids,
            log_probs=completion.log_probs if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields={"global_steps": self._step},
        )

    def _seed_for(self, prompt: list[int]) -> list[int]:
        """A seed for an agent loop that gives none. It follows the run's seed, the step, the prompt and the sample."""
        fingerprint = zlib.crc32(np.array(prompt).tobytes())
        self._samples_drawn[fingerprint] += 1
        return [self._config.seed, self._step or 0, fingerprint, self._samples_drawn[fingerprint]]

    async def _serve(self) -> None:
        while self._waiting:
            await self._wait_for_more_requests()
            batch = self._take_batch()
            prompts = [request.prompt for request in batch]
            seeds = [request.seed for request in batch]
            try:
                completions = await asyncio.to_thread(decode, self._model, prompts, batch[0].sampling, seeds)
            except Exception as error:  # the callers must hear of it, or the trainer would wait for ever
                for request in batch:
                    request.completion.set_exception(error)
            else:
                for request, completion in zip(batch, completions, strict=True):
                    request.completion.set_result(completion)
        # The trainer needs what the KV cache took.
        torch.cuda.empty_cache()
        release_free_memory()

    async def _wait_for_more_requests(self) -> None:
        """Returns once no more come, or a batch is full."""
        while self._expects_more and len(self._waiting) < self._config.max_num_seqs:
            before = len(self._waiting)
            await asyncio.sleep(_QUIET_SECONDS)
            if len(self._waiting) == before:
                return

    def _take_batch(self) -> list[_Request]:
        sampling = self._waiting[0].sampling
        alike = list(itertools.takewhile(lambda request: request.sampling == sampling, self._waiting))
        longest = max(len(request.prompt) for request in alike) + sampling.max_tokens
        rows = max(1, min(self._config.max_num_seqs, MAX_DECODER_CACHE_BYTES // cache_bytes(self._model, longest)))
        if len(alike) > rows:  # a batch is padded to its longest prompt
            alike.sort(key=lambda request: len(request.prompt))
        self._waiting[: len(alike)] = alike[rows:]
        return alike[:rows]


def _server_name(replica_rank: int) -> str:
    return f"klrepro-generation-{replica_rank}"


def _node_and_card(worker: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["GPU"][0]


class DecoderReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        """The server shares its rank's card. Ray would hide every card from it, since it reserves none."""
        name = _server_name(self.replica_rank)
        node, card = await self.workers[0].__ray_call__.remote(_node_and_card)
        variables = dict.fromkeys(get_platform().ray_noset_envvars(), "1") | {"CUDA_VISIBLE_DEVICES": card}
        actor = ray.remote(GenerationServer).options(
            name=name,
            max_concurrency=_MAX_WAITING_REQUESTS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": variables},
        )
        server = actor.remote(self.model_config.path, self.config, get_platform().device_name)
        self.servers = [server]
        set_server(self, server, name)

    async def sleep(self) -> None:
        """Does nothing: the weights stay where they are, and a KV cache lasts only for its batch."""

    wake_up = sleep


class WeightSender(BaseRollout):
    """The weight sync, inside each training rank. Without tensor parallelism, every rank has a replica of its own."""

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        global_steps: int | None = None,
        peft_config: JsonObject | None = None,
        **_: Any,
    ) -> None:
        """Sends the weights to this rank's server. With a `peft_config`, they are only the adapter's."""
        server = ray.get_actor(_server_name(torch.distributed.get_rank()))
        # NumPy arrays travel through Ray's shared memory; tensors would be pickled.
        arrays = {name: tensor.float().cpu().numpy() for name, tensor in weights}
        await server.load_weights.remote(arrays, global_steps, peft_config)

    async def resume(self, tags: list[str]) -> None:
        """Does nothing, since nothing was released."""

    async def release(self) -> None:
        """Does nothing: the weights stay where they are."""


class TurnRouter(GlobalRequestLoadBalancer):
    """Sends each request to the replica that waits for it. verl's router would take the least busy one."""

    def __init__(self, servers: dict[str, Any], config: object) -> None:
        super().__init__(servers)
        self.replicas = list(servers.items())

    def require_acquire_fields(self) -> list[str]:
        return ["sampling_params"]

    def acquire_server(self, request_id: str, sampling_params: SamplingSettings) -> tuple[str, Any]:
        turn = Turn.among(sampling_params.get("extra_args"))
        return self.replicas[turn.replica] if turn else super().acquire_server(request_id)
