"""Tells the failures that have a remedy apart. Only text is left of them: they cross several processes."""

import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["bad input", "full disk", "out of memory", "stall", "error"]

# torch.save does not pass the system's message on.
_FULL_DISK = re.compile(
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|\] \. unexpected pos \d+"
)
_DEVICE_MEMORY = re.compile(
    r"torch\.(?:cuda\.)?OutOfMemoryError|CUDA out of memory|CUDA [Ee]rror: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|is less than desired GPU memory utilization|No available memory for the cache blocks"
)
_HOST_MEMORY = re.compile(r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|node running low on memory")


@dataclass(frozen=True)
class Failure:
    kind: Kind
    stage: str
    """start, rollout, actor, critic, save, export, or training if no more is known."""
    cause: str


def classify(output: str, device: str) -> Kind:
    """On GPUs the ladder moves things to the host, so it is no remedy for a lack of host memory."""
    if _FULL_DISK.search(output):
        return "full disk"
    if _DEVICE_MEMORY.search(output) or (device == "cpu" and _HOST_MEMORY.search(output)):
        return "out of memory"
    return "error"
