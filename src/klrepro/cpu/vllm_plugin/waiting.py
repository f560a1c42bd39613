"""How vLLM's processes wait for each other on the CPU."""

from typing import Any

from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

_LOOK_AGAIN_MS = 25


class RestingCondition(SpinCondition):
    def __init__(self, **settings: Any) -> None:
        super().__init__(busy_loop_s=0, **settings)

    def wait(self, timeout_ms: int | None = None) -> None:
        """A wake-up is now and then lost, which without spinning would hang the engine. The caller waits in a loop."""
        super().wait(_LOOK_AGAIN_MS)
