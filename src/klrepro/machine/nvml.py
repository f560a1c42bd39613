"""The GPUs that CUDA would show, from NVIDIA's management library, and what is wrong with those that it would not."""

import os
from dataclasses import dataclass
from pathlib import Path

import pynvml

_DRIVER_DEVICE = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    memory_gb: float
    compute_capability: float


class _UnusableError(Exception):
    """Says why."""


def find_gpus() -> tuple[tuple[Gpu, ...], str | None]:
    """The usable GPUs, and the first fault. A machine that simply has no GPU has no fault."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = None if visible is None else [name.strip() for name in visible.split(",")]
    if names and _ends_the_list(names[0]):
        return (), None
    try:
        pynvml.nvmlInit()
        try:
            return _visible_gpus(names)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return (), f"NVIDIA's driver does not answer (NVML: {error}). Reload it, or restart the machine."
        hint = "In a container, add 'utility' to NVIDIA_DRIVER_CAPABILITIES."
        return (), f"There is an NVIDIA driver, but no libnvidia-ml.so.1. {hint}" if _DRIVER_DEVICE.exists() else None


def _visible_gpus(names: list[str] | None) -> tuple[tuple[Gpu, ...], str | None]:
    gpus: list[Gpu] = []
    faults, count = [], pynvml.nvmlDeviceGetCount()
    for name in names or map(str, range(count)):
        if _ends_the_list(name):
            break
        try:
            index = _index_of(name, count, gpus)
        except _UnusableError as error:
            faults.append(str(error))
            break  # as CUDA does at the first entry that it cannot use
        try:
            gpus.append(_describe(index))
        except _UnusableError as error:
            faults.append(str(error))
    return tuple(gpus), next(iter(faults), None)


def _ends_the_list(name: str) -> bool:
    return not name or name.startswith("-")


def _index_of(name: str, count: int, earlier: list[Gpu]) -> int:
    if name.startswith("MIG-"):
        raise _UnusableError(f"CUDA_VISIBLE_DEVICES names the MIG instance {name}, and verl needs whole GPUs.")
    named = [index for index in range(count) if name == str(index) or (name[:4] == "GPU-" and _has_uuid(index, name))]
    if len(named) != 1:
        raise _UnusableError(f"'{name}' in CUDA_VISIBLE_DEVICES does not name one of the {count} GPUs.")
    if any(gpu.index == str(named[0]) for gpu in earlier):
        raise _UnusableError(f"CUDA_VISIBLE_DEVICES names GPU {named[0]} twice.")
    return named[0]


def _has_uuid(index: int, start: str) -> bool:
    try:
        return pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)).startswith(start)
    except pynvml.NVMLError:  # a broken card that was not asked for is no fault
        return False


def _describe(index: int) -> Gpu:
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = pynvml.nvmlDeviceGetUUID(card), pynvml.nvmlDeviceGetName(card)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    except pynvml.NVMLError as error:
        raise _UnusableError(f"GPU {index} does not answer (NVML: {error}).") from None
    if _is_partitioned(card):
        raise _UnusableError(f"GPU {index} ({name}) is in MIG mode, and verl needs whole GPUs.")
    try:
        return Gpu(str(index), uuid, name, pynvml.nvmlDeviceGetMemoryInfo(card).total / 1e9, major + minor / 10)
    except pynvml.NVMLError as error:
        raise _UnusableError(f"GPU {index} ({name}) does not report its memory (NVML: {error}).") from None


def _is_partitioned(card: object) -> bool:
    try:
        return pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError:  # most cards have no MIG
        return False
