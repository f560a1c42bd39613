"""What verl needs of a rollout backend: a replica that starts a server, and an adapter that sends it weights."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from klrepro.cpu.server import GenerationServer
from klrepro.train.runtime.verl_private import set_server

_MAX_WAITING_REQUESTS = 100_000


def _server_name(replica_rank: int) -> str:
    return f"klrepro-generation-{replica_rank}"


class CpuReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank)
        actor = ray.remote(GenerationServer).options(name=name, max_concurrency=_MAX_WAITING_REQUESTS)
        server = actor.remote(self.model_config.path, self.config)
        self.servers = [server]
        set_server(self, server, name)

    async def sleep(self) -> None:
        """There is no device memory to hand back to the trainer."""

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
        arrays = {name: tensor.float().numpy() for name, tensor in weights}
        await server.load_weights.remote(arrays, global_steps, peft_config)

    async def resume(self, tags: list[str]) -> None:
        """Nothing was released."""

    async def release(self) -> None:
        """There is no device memory to hand back to the trainer."""
