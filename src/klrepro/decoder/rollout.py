"""What verl needs of a rollout backend: a replica that starts a server, and an adapter that sends it weights."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from klrepro.decoder.server import GenerationServer
from klrepro.train.runtime.verl_private import set_server

_MAX_WAITING_REQUESTS = 100_000


def _server_name(replica_rank: int) -> str:
    return f"klrepro-generation-{replica_rank}"


def _node_and_card(worker: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["GPU"][0]


class DecoderReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        """The server shares its rank's card. Ray would hide every card from it, since it reserves none."""
        name, (node, card) = _server_name(self.replica_rank), await self.workers[0].__ray_call__.remote(_node_and_card)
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
        """The weights stay where they are, and a KV cache lasts only for its batch."""

    wake_up = sleep


class WeightSender(BaseRollout):
    """Lives in each training rank. Without tensor parallelism, every rank has a replica of its own."""

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        """With a `peft_config`, the weights are only the adapter's."""
        server = ray.get_actor(_server_name(torch.distributed.get_rank()))
        # NumPy arrays travel through Ray's shared memory; tensors would be pickled.
        arrays = {name: tensor.float().cpu().numpy() for name, tensor in weights}
        await server.load_weights.remote(arrays, global_steps, peft_config)

    async def resume(self, tags: list[str]) -> None:
        """Nothing was released."""

    async def release(self) -> None:
        """The weights stay where they are."""
