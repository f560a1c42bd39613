"""The files that a run keeps in /dev/shm. They are memory, and a killed process cannot remove its own."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil

from klrepro.util.paths import SHARED_MEMORY

# vLLM's queues and locks, verl's bucket of weights, and NCCL's buffers. A user's model may lie there too.
_PREFIXES = ("psm_", "sem.mp-", "verl_weights_", "nccl-")


def files_mapped_by(processes: Iterable[psutil.Process]) -> set[str]:
    """By inode, since a semaphore is mapped under a temporary name."""
    inodes = set()
    for process in processes:
        with contextlib.suppress(OSError):
            mappings = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
            inodes |= {int(line.split()[4]) for line in mappings if f" {SHARED_MEMORY}/" in line}
    names = set()
    for path in SHARED_MEMORY.glob("*") if inodes else ():
        with contextlib.suppress(OSError):
            if path.name.startswith(_PREFIXES) and path.stat().st_ino in inodes:
                names.add(path.name)
    return names


def remove_files(names: Iterable[str]) -> None:
    for name in names:
        if name.startswith(_PREFIXES):
            with contextlib.suppress(OSError):
                (SHARED_MEMORY / Path(name).name).unlink()
