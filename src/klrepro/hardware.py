"""What this machine has, and whether a recipe fits it."""

import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from klrepro.recipe.schema import Hardware

_MIN_COMPUTE_CAPABILITY = 8.0  # flash-attn 2 and bfloat16 need Ampere or newer
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    memory_gb: float
    compute_capability: float


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    cores: int
    memory_gb: float

    def describe(self) -> str:
        kinds = [f"{gpu.name} ({gpu.memory_gb:.0f} GB)" for gpu in self.gpus]
        gpus = " and ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds)) or "no GPU"
        return f"{gpus}, {self.cores} cores and {self.memory_gb:.0f} GB of memory"

    def able_gpus(self, needs: Hardware) -> list[Gpu]:
        recent = [gpu for gpu in self.gpus if gpu.compute_capability >= _MIN_COMPUTE_CAPABILITY]
        return [gpu for gpu in recent if needs.device == "cuda" and gpu.memory_gb >= needs.gpu_memory_gb]

    def gpus_for(self, needs: Hardware) -> list[Gpu]:
        """The cards that a run would take on an idle machine; too few if it does not fit."""
        return self.able_gpus(needs)[: needs.ranks_per_node]

    def fits(self, needs: Hardware) -> bool:
        has_devices = needs.device == "cpu" or len(self.gpus_for(needs)) == needs.ranks_per_node
        return has_devices and self.memory_gb >= needs.host_memory_gb

    def runs_at_once(self, needs: Hardware) -> int:
        """A run on the CPU takes every core, and one on a cluster the whole cluster."""
        if needs.device == "cpu" or needs.nodes > 1:
            return 1
        by_memory = int(self.memory_gb // max(needs.host_memory_gb, 1))
        return max(1, min(len(self.able_gpus(needs)) // needs.ranks, by_memory))


def describe_needs(needs: Hardware) -> str:
    count, where = needs.ranks_per_node, f" on each of {needs.nodes} nodes" * (needs.nodes > 1)
    gpus = f"{count} GPU{'s' * (count > 1)} of {needs.gpu_memory_gb:g} GB (Ampere or newer)"
    return f"{'a CPU' if needs.device == 'cpu' else gpus} and {needs.host_memory_gb:g} GB of memory{where}"


def detect_machine() -> Machine:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    memory = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
    return Machine(_visible_gpus(), len(os.sched_getaffinity(0)), memory / 1e9)


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _visible_gpus() -> tuple[Gpu, ...]:
    installed = _installed_gpus()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return tuple(installed)
    visible = []
    for name in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        named = [gpu for gpu in installed if name == gpu.index or (name[:4] == "GPU-" and gpu.uuid.startswith(name))]
        if len(named) != 1 or named[0] in visible:
            break  # as CUDA does at the first entry that it cannot use
        visible += named
    return tuple(visible)


def _installed_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for line in listing.splitlines():
        try:
            index, uuid, name, mebibytes, capability = map(str.strip, line.split(","))
            gpus.append(Gpu(index, uuid, name, float(mebibytes) * 2**20 / 1e9, float(capability)))
        except ValueError:
            continue  # a warning, or a card that reports [N/A] for its memory
    return gpus
