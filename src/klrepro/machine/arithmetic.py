"""Chooses the arithmetic of a run. The portable kind gives the same bits on every x86-64 processor with AVX2.

Left alone, torch, MKL and oneDNN each choose kernels by processor, and those add in different orders.
"""

import os

from klrepro.machine.hardware import has_avx2
from klrepro.spec.recipe import TINY_MODEL, Arithmetic, Recipe
from klrepro.util.cores import usable_cores
from klrepro.util.errors import InputError

PORTABLE_VARIABLES = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_CBWR": "COMPATIBLE",  # the only one of MKL's code paths that AMD's processors take too
    "MKL_DYNAMIC": "FALSE",  # or MKL takes fewer threads on fewer cores
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
"""A process must have these variables before its first operation on a tensor."""


def usual_arithmetic() -> Arithmetic:
    """Returns the arithmetic that the tiny model uses on this processor, unless it is told otherwise."""
    return "portable" if has_avx2() else "native"


def arithmetic_of(recipe: Recipe) -> Arithmetic:
    """Resolves 'auto' for this machine, and refuses portable arithmetic where it cannot be had."""
    is_tiny_on_cpu = recipe.model.name == TINY_MODEL and recipe.hardware.device == "cpu"
    if recipe.arithmetic == "auto":
        return usual_arithmetic() if is_tiny_on_cpu else "native"
    if recipe.arithmetic == "portable" and recipe.hardware.device != "cpu":
        raise InputError("arithmetic=portable is for runs on the CPU. Set arithmetic=auto.")
    if recipe.arithmetic == "portable" and not has_avx2():
        raise InputError(
            "arithmetic=portable needs an x86-64 processor with AVX2, and this one has none. Set arithmetic=native."
        )
    return recipe.arithmetic


def use_arithmetic_of(recipe: Recipe) -> None:
    """Sets the arithmetic for what this process evaluates by itself. It must not have used torch yet.

    A larger model is evaluated natively after training, since an export in float32 would take five times as long.
    """
    if arithmetic_of(recipe) == "portable" and (recipe.model.name == TINY_MODEL or recipe.eval_only):
        os.environ.update(PORTABLE_VARIABLES | thread_limits(recipe.running.threads or usable_cores()))


def is_portable_process() -> bool:
    """Tells whether this process has portable arithmetic. oneDNN cuts a large product by the size of the cache."""
    return all(os.environ.get(name) == value for name, value in PORTABLE_VARIABLES.items())


def variables_for(arithmetic: Arithmetic) -> dict[str, str]:
    return dict(PORTABLE_VARIABLES) if arithmetic == "portable" else {}


def spin_limit() -> dict[str, str]:
    """Returns the variable that limits how long torch's idle threads spin.

    By default they spin for so long that, beside other work, a small model takes ten times the time.
    """
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "5000")}


def thread_limits(threads: int) -> dict[str, str]:
    """Returns the variables that limit a process's threads.

    Snakemake sets them to the whole job's cores, which every rank would then take.
    """
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
