"""The software that a command needs beyond the light install."""

import importlib.util
import shutil
from dataclasses import replace

from klrepro.errors import HOW_TO_INSTALL_TRAINING, InputError
from klrepro.recipe.plan import Plan
from klrepro.recipe.schema import Recipe

_MEGATRON = ("megatron.core", "megatron.bridge", "transformer_engine")


def require_training() -> None:
    if _missing("snakemake", "torch", "verl"):
        raise InputError(f"Training and generation are not installed. {HOW_TO_INSTALL_TRAINING}")


def require_vllm(*others: str) -> None:
    if missing := _missing("vllm", *others):
        raise InputError(
            f"GPUs need {missing}. Use ./run, or install requirements/vllm.txt and then requirements/flash-attn.txt "
            "with pip's --no-deps. CUDA_VISIBLE_DEVICES= keeps a command on the CPU."
        )


def require_software(recipe: Recipe) -> None:
    if recipe.hardware.device == "cuda":
        require_vllm("flash_attn")
    if recipe.running.profile_steps and not shutil.which("nsys"):
        raise InputError("running.profile_steps needs Nsight Systems, and there is no nsys on PATH.")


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
