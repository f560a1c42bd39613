"""The software that a command needs beyond the light install."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from klrepro.util.errors import HOW_TO_INSTALL_TRAINING, InputError
from klrepro.util.paths import WORKFLOW_ROOT


def require_training() -> None:
    if missing_modules("snakemake", "torch", "verl"):
        raise InputError(f"Training and generation are not installed. {HOW_TO_INSTALL_TRAINING}")


def require_vllm(*others: str) -> None:
    if (
        missing_modules("vllm")
        and Path(sys.prefix) == WORKFLOW_ROOT / ".venv"
        and (Path(sys.prefix) / ".location").exists()
    ):
        subprocess.run([WORKFLOW_ROOT / "run", "--with-vllm", "true"], check=False)  # this environment is ./run's
        importlib.invalidate_caches()
    if missing := missing_modules("vllm", *others):
        raise InputError(
            f"This needs {missing}. Use ./run, or install requirements/vllm.txt with pip's --no-deps. "
            "The engine torch needs no more than is installed."
        )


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


def missing_modules(*modules: str) -> str:
    return " and ".join(name for name in modules if not _is_installed(name))


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False
