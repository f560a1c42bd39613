"""The software that a command needs beyond the light install."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from klrepro.errors import HOW_TO_INSTALL_TRAINING, InputError
from klrepro.paths import WORKFLOW_ROOT
from klrepro.recipe.plan import Plan
from klrepro.recipe.schema import Recipe

_MEGATRON = ("megatron.core", "megatron.bridge", "transformer_engine")


def require_training() -> None:
    if _missing("snakemake", "torch", "verl"):
        raise InputError(f"Training and generation are not installed. {HOW_TO_INSTALL_TRAINING}")


def require_vllm(*others: str) -> None:
    if _missing("vllm") and Path(sys.prefix) == WORKFLOW_ROOT / ".venv" and (Path(sys.prefix) / ".location").exists():
        subprocess.run([WORKFLOW_ROOT / "run", "--with-vllm", "true"], check=False)  # this environment is ./run's
        importlib.invalidate_caches()
    if missing := _missing("vllm", *others):
        locks = "requirements/vllm.txt" + " and then requirements/flash-attn.txt" * bool(others)
        raise InputError(
            f"This needs {missing}. Use ./run, or install {locks} with pip's --no-deps. "
            "On the CPU, the engine torch needs no more than is installed."
        )


def require_software(recipe: Recipe) -> None:
    if recipe.rollout_engine == "vllm":
        require_vllm(*["flash_attn"] * (recipe.hardware.device == "cuda"))
    if recipe.running.profile_steps and not shutil.which("nsys"):
        raise InputError("running.profile_steps needs Nsight Systems, and there is no nsys on PATH.")


def require_triton_toolchain() -> None:
    """Triton builds a C module before its first kernel. This looks where it does, on the machine that has the GPU."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise InputError(
            f"On GPUs, Triton needs a C compiler, and there is no {' or '.join(compilers)} on PATH. "
            "Install gcc, or name a compiler in CC."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not (header := Path(sysconfig.get_path("include", scheme), "Python.h")).exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise InputError(f"On GPUs, Triton needs Python's headers, and there is no {header}. Install {package}.")


def without_missing_engines(plan: Plan) -> Plan:
    """A sweep goes on without an arm whose engine is not installed. Any other study is refused."""
    arms = [run.arm for run in plan.runs if run.recipe.engine == "megatron"]
    if not arms or not (missing := _missing(*_MEGATRON)):
        return plan
    reason = f"engine=megatron needs {missing}, which ./run does not install."
    others = [run for run in plan.runs if run.arm not in arms]
    if not (plan.base and others):
        raise InputError(reason)
    return replace(plan, runs=others, not_run=plan.not_run | dict.fromkeys(arms, reason))


def _missing(*modules: str) -> str:
    return " and ".join(name for name in modules if not _is_installed(name))


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False
