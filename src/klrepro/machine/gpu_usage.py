"""Samples the cards from outside. verl's own figures leave out vLLM's memory, and it has none for idle time."""

import contextlib
import threading
import time
from collections.abc import Sequence
from statistics import fmean

import pynvml

_INTERVAL_SECONDS = 1
_IDLE_BELOW = 0.05


class GpuSampler:
    def __init__(self, gpus: Sequence[str]) -> None:
        """`gpus` are UUIDs."""
        self._gpus = list(gpus)
        self._samples: list[tuple[float, float]] = []

    def start(self) -> None:
        if self._gpus:
            threading.Thread(target=self._keep_sampling, daemon=True).start()

    def sample(self) -> None:
        """A failed query costs a sample, never the run."""
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            for uuid in self._gpus:
                with contextlib.suppress(pynvml.NVMLError):
                    card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                    percent, memory = (
                        pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
                        pynvml.nvmlDeviceGetMemoryInfo(card),
                    )
                    self._samples.append((percent / 100, memory.used / 1e9))
            pynvml.nvmlShutdown()

    def take(self) -> dict[str, float]:
        """Over all cards, since the last call."""
        samples, self._samples = self._samples, []
        if not samples:
            return {}
        busy, memory = zip(*samples, strict=True)
        return {
            "gpu/utilization": fmean(busy),
            "gpu/idle_share": fmean(share < _IDLE_BELOW for share in busy),
            "gpu/peak_memory_gb": max(memory),
        }

    def _keep_sampling(self) -> None:
        while True:
            self.sample()
            time.sleep(_INTERVAL_SECONDS)
