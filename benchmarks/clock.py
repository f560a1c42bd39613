"""Replay buffers that note the time whenever a training step asks for its batch."""

from typing import Any

from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from benchmarks.measuring import note_time
from klrepro.train.runtime.replay import POLL_SECONDS, WholeBatchBuffer


class _Noting:
    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> Any:
        if partition_id == "train":
            note_time()
        return super().sample(global_steps, partition_id, batch_size)  # type: ignore[misc]


class Ours(_Noting, WholeBatchBuffer):
    pass


class Verls(_Noting, ReplayBuffer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(poll_interval=POLL_SECONDS, **kwargs)
