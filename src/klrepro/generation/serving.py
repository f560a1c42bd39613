"""For a rollout server: many requests in one Ray call, where verl makes three calls for each."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any


class BatchServing:
    generate: Callable[..., Awaitable[Any]]

    async def generate_batch(self, requests: Sequence[Mapping[str, Any]]) -> list[Any]:
        return await asyncio.gather(*(self.generate(**request) for request in requests))
