"""Sends each request to the replica that waits for it. verl's router takes the least busy one."""

from typing import Any

from verl.workers.rollout.router import GlobalRequestLoadBalancer

from klrepro.generation.turns import Turn


class TurnRouter(GlobalRequestLoadBalancer):
    def __init__(self, servers: dict[str, Any], config: dict[str, Any]) -> None:
        super().__init__(servers)
        self.replicas = list(servers.items())

    def require_acquire_fields(self) -> list[str]:
        return ["sampling_params"]

    def acquire_server(self, request_id: str, sampling_params: dict[str, Any]) -> tuple[str, Any]:
        turn = Turn.among(sampling_params.get("extra_args"))
        return self.replicas[turn.replica] if turn else super().acquire_server(request_id)
