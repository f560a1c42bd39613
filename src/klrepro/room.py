"""Whether this machine has the disk, the memory and the shared memory for a run."""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from klrepro.errors import InputError
from klrepro.hardware import Machine
from klrepro.paths import SHARED_MEMORY, nearest_existing
from klrepro.recipe.footprint import Footprint, as_sum

_SHARED_GB_A_RANK = 1  # our rule of thumb for NCCL's and vLLM's buffers; a container's default is 0.064 in all


def check_disk(scratch: Path, needed_gb: float, begun: Iterable[Path] = ()) -> float:
    """Returns the GB to spare. What lies in the folders of runs that have `begun` is part of the need."""
    needed_gb -= sum(map(_bytes_in, begun)) / 1e9
    if (free_gb := shutil.disk_usage(nearest_existing(scratch)).free / 1e9) < needed_gb:
        raise InputError(
            f"Checkpoints and exports need {needed_gb:,.1f} GB more, and the disk of {scratch} has {free_gb:,.1f} GB "
            "free. Make room, or pass scratch=DIR on a larger disk."
        )
    return free_gb - needed_gb


def check_memory(footprint: Footprint, machine: Machine) -> None:
    hardware = footprint.recipe.hardware
    if footprint.host > machine.memory_gb:
        raise InputError(
            f"model.name={footprint.recipe.model.name} needs host memory of {as_sum(footprint.host_terms)}, and this "
            f"machine has {machine.memory_gb:.0f} GB. Use a smaller model or a larger machine."
        )
    if footprint.recipe.rollout_engine == "vllm":
        needed_gb = _SHARED_GB_A_RANK * hardware.ranks_per_node
        free_gb = shutil.disk_usage(SHARED_MEMORY).free / 1e9 if SHARED_MEMORY.is_dir() else 0
        if free_gb < needed_gb:
            raise InputError(
                f"hardware.ranks={hardware.ranks} needs {needed_gb} GB of shared memory, and {SHARED_MEMORY} has "
                f"{free_gb:.2f} GB free. Enlarge it; for a container, pass --shm-size={2 * needed_gb}g or --ipc=host."
            )


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # a run may be freeing it
            total += path.lstat().st_size
    return total
