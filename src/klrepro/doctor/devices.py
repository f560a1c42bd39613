"""The stages before any training. Without a GPU, the CPU stands in for a card, and gloo for NCCL."""

import os
from pathlib import Path

from klrepro.machine.hardware import ANY_GPU, HOW_TO_STAY_ON_THE_CPU, Machine
from klrepro.machine.imports import check_imports
from klrepro.machine.prerequisites import missing_modules, require_training, require_triton_toolchain
from klrepro.util.errors import KlreproError

_CPU_RANKS = 2
_OPTIONAL = ("flash_attn", "vllm")


class Skipped(Exception):
    """Says why the stage does not apply to this machine."""


def check_driver_and_imports(machine: Machine) -> str:
    if machine.gpu_fault:
        raise KlreproError(f"{machine.gpu_fault} {HOW_TO_STAY_ON_THE_CPU}")
    if machine.gpus and not machine.able_gpus(ANY_GPU):
        raise KlreproError(f"Training needs cards that are Ampere or newer. {HOW_TO_STAY_ON_THE_CPU}")
    require_training()
    in_order = ("torch", "flash_attn", "transformers", "peft", "ray", "vllm", "verl")
    modules = [name for name in in_order if name not in _OPTIONAL or not missing_modules(name)]
    check_imports(modules)
    if machine.gpus:
        require_triton_toolchain()
    return f"Imported {', '.join(modules)}."


def check_kernels(machine: Machine) -> str:
    import torch

    if machine.gpus and not torch.cuda.is_available():
        torch.cuda.init()  # its error says why
    devices = [f"cuda:{number}" for number in range(len(machine.gpus))] or ["cpu"]
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = left.double() @ right.double()
    for device in devices:
        error = ((left.to(device) @ right.to(device)).cpu() - expected).norm() / expected.norm()
        if not error < 0.01:
            raise KlreproError(f"A product in bfloat16 on {device} is off by {float(error):.1%}.")
    return f"A product in bfloat16 is right on {', '.join(devices)}."


def check_collectives(machine: Machine) -> str:
    import torch

    if len(machine.gpus) == 1:
        raise Skipped("There is one card.")
    ranks, backend = (len(machine.gpus), "nccl") if machine.gpus else (_CPU_RANKS, "gloo")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    try:
        torch.multiprocessing.spawn(_sum_ranks, (ranks, backend, Path("rendezvous").resolve()), ranks)
    except torch.multiprocessing.ProcessRaisedException as error:
        raise KlreproError(str(error).strip().splitlines()[-1]) from error
    return f"{ranks} ranks summed 16 MB each through {backend}."


def _sum_ranks(rank: int, ranks: int, backend: str, rendezvous: Path) -> None:
    import torch

    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=ranks)
    values = torch.full([4_000_000], rank + 1.0, device=device)
    torch.distributed.all_reduce(values)
    if not bool((values == ranks * (ranks + 1) / 2).all()):
        raise KlreproError(f"Rank {rank} got a wrong sum.")
    torch.distributed.destroy_process_group()
