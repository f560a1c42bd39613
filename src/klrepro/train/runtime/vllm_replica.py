"""verl's vLLM server, which also takes its requests a batch at a time."""

from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from klrepro.generation.serving import BatchServing


class VllmServer(BatchServing, vLLMHttpServer):
    pass


class VllmReplica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(VllmServer)
