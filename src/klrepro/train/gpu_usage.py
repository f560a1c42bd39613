"""Samples the cards from outside. verl's own figures leave out vLLM's memory, and it has none for idle time."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Sequence
from statistics import fmean

_INTERVAL_SECONDS = 1
_IDLE_BELOW = 0.05


class GpuSampler:
    def __init__(self, gpus: Sequence[str]) -> None:
        self._gpus = ",".join(gpus)
        self._samples: list[tuple[float, float]] = []

    def start(self) -> None:
        if self._gpus:
            threading.Thread(target=self._keep_sampling, daemon=True).start()

    def sample(self) -> None:
        """A failed query costs a sample, never the run."""
        query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", f"--id={self._gpus}"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=True, timeout=30)
            for line in listing.stdout.splitlines():
                with contextlib.suppress(ValueError):  # [N/A]
                    percent, mebibytes = map(float, line.split(","))
                    self._samples.append((percent / 100, mebibytes * 2**20 / 1e9))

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
