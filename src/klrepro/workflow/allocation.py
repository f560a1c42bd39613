"""What a job that trains or generates asks of Snakemake, and through it of Slurm."""

import math
from dataclasses import dataclass, replace

from klrepro.recipe.schema import Hardware

SLOTS = "run_slots"

_CORES_A_GPU = 4
_CORES_WITHOUT_GPUS = 2
_MEMORY_MARGIN = 1.125  # Ray kills workers at 95% of a job's memory
_EVALUATION_GB = 48  # nothing is offloaded there: the host only reads the weights
JOB_MINUTES = 8 * 60  # a run that needs more is submitted again, and continues from its checkpoint


@dataclass(frozen=True)
class Allocation:
    hardware: Hardware
    at_once: int
    is_submitted: bool

    def threads(self, cores: int) -> int:
        return self._cores if self.is_submitted else max(1, cores // self.at_once)

    @property
    def resources(self) -> dict[str, int]:
        if not self.is_submitted:
            return {SLOTS: 1}
        memory = math.ceil(self.hardware.host_memory_gb * _MEMORY_MARGIN * 1e9 / 2**20)
        # By default the executor asks for a task for each GPU, and so for that many times the CPUs.
        gpus = {"gpu": self.hardware.ranks, "tasks_per_gpu": 0} if self.hardware.device == "cuda" else {}
        return {SLOTS: 1, "nodes": 1, "cpus_per_task": self._cores, "mem_mb": memory, "runtime": JOB_MINUTES, **gpus}

    @property
    def for_evaluation(self) -> "Allocation":
        memory = min(self.hardware.host_memory_gb, _EVALUATION_GB)
        hardware = self.hardware.model_copy(update={"ranks": 1, "host_memory_gb": memory})
        return replace(self, hardware=hardware, at_once=1)

    @property
    def _cores(self) -> int:
        return _CORES_A_GPU * self.hardware.ranks if self.hardware.device == "cuda" else _CORES_WITHOUT_GPUS
