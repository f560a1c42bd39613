"""Lays out what the driver needs on this machine: a private folder, verl's config and the environment."""

import importlib.metadata
import math
import os
import pprint
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from klrepro.machine.arithmetic import arithmetic_of, thread_limits, variables_for
from klrepro.machine.hardware import Machine
from klrepro.machine.quick_imports import variables_for_quick_imports
from klrepro.models.shape import read_shape
from klrepro.spec.own_files import modules_for_verl, own_algorithm, own_code
from klrepro.spec.recipe import Recipe
from klrepro.spec.reward_terms import parse_reward
from klrepro.tasks import SCORER_VERSION
from klrepro.util.files import JsonObject, digest_of_file, write_atomically, write_json
from klrepro.util.paths import PACKAGE, cache_folder, nearest_existing
from klrepro.verl.config.backends import backend_of, takes_turns
from klrepro.verl.config.compose import apply_settings
from klrepro.verl.config.run import Run
from klrepro.verl.config.speed import batches_rollouts, has_a_function_for_verl, shares_prefixes
from klrepro.verl.config.translate import (
    OUR_REWARDS,
    ROLLOUT,
    WEIGHT_BUCKET,
    WRAPPED_MANAGERS,
    Settings,
    locations,
    rewards_in_loop,
)
from klrepro.verl.forking import WITHOUT_STARTING_CUDA
from klrepro.verl.local_ray import isolation_environment
from klrepro.verl.metrics import HIDES_TEST
from klrepro.verl.own_algorithm import OwnAlgorithm
from klrepro.verl.scratch import Scratch
from klrepro.verl.trainer_settings import Attempt, Cluster, TrainerSettings

CONFIG_FILE = "config.json"
CAUSE_FILE = "cause.txt"
STAGE_FILE = "stage.txt"
REWARD_FILE = "reward.txt"  # not in the config, where OmegaConf would read a ${ in a path
GRADER_FILE = "grader.txt"
REWARD_FAILURE_FILE = "reward-failure.txt"  # of any function of the user's
CODE_FILE = "code.json"  # the digests of the user's files that are run where they lie
MODULES = "modules"  # links to those of the user's that verl imports
FOLDER_PREFIX = "klr-"
SHARE_PREFIXES = "KLREPRO_SHARE_PREFIXES"
"""An environment variable, since a training worker is given only its own part of the config."""
ALGORITHM_FOLDER = "KLREPRO_ALGORITHM_FOLDER"
"""Another, which is set if the advantage or the loss is the user's."""
ALLOCATOR_VARIABLES = {
    # Or glibc gives the activations' memory back after every pass, and the next one faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    "MALLOC_TOP_PAD_": str(64 * 2**20),
    "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages for large tensors, which then take far fewer faults
}

# Ray's sockets go below this folder, and a socket's path may have only 107 bytes.
_USABLE_TEMPORARY_FOLDER = re.compile(r"[\w/.-]{1,22}", re.ASCII)
# What would tie this run to somebody else's Ray, or to the ranks of a surrounding job.
_FOREIGN_VARIABLES = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR", "RANK")
# Slurm can set these on nodes with NVIDIA's cards too, and verl then refuses to start a rank.
_AMD_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_MAX_THREADS_BESIDE_GPUS = 8
_NSIGHT = "global_profiler.global_tool_config.nsys"


@contextmanager
def launch_folder(links: Mapping[str, Path], shared: Path | None = None) -> Iterator[Path]:
    """A temporary folder for one launch, with `links` to the model, data, record and scratch folders.

    verl reaches them through links in here, so no character in a user's path can trouble Hydra, Ray or datasets.
    For a cluster it lies in `shared`, which every node sees.
    """
    usual = tempfile.gettempdir()
    parent = shared or (usual if _USABLE_TEMPORARY_FOLDER.fullmatch(usual) else "/tmp")
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        for link, target in links.items():
            (folder / link).symlink_to(target.resolve())
        yield folder


def launch_config(
    run: Run,
    attempt: Attempt,
    stop_token_ids: Sequence[int],
    folder: Path,
    gpus: Sequence[str] = (),
    cluster: Mapping[str, Any] | None = None,
    scorer_version: int = SCORER_VERSION,
    health_limits: Mapping[str, float] | None = None,
) -> JsonObject:
    """verl's config for one launch. It also writes the files that the trainer's processes read beside it."""
    recipe = run.recipe
    ours = TrainerSettings(
        folder=folder,
        trains=attempt.trains,
        steps=run.steps,
        pause_after=attempt.pause_after,
        stop_token_ids=list(stop_token_ids),
        template_arguments=dict(run.verl.template_arguments),
        kl=attempt.kl,
        guard=recipe.guard,
        health_limits=dict(health_limits or {}),
        format_score=recipe.format_score,
        scorer_version=scorer_version,
        dtype=recipe.dtype,
        hardware=recipe.hardware,
        critic_ranks=recipe.critic_ranks,
        gpus=list(gpus),
        cluster=Cluster(**cluster) if cluster else None,
        backend=recipe.rollout_engine,
        forks_workers=recipe.running.fork_workers and not cluster,
        takes_turns=takes_turns(recipe),
        rewards_in_loop=rewards_in_loop(recipe),
        has_own_reward=has_a_function_for_verl(recipe) or any(term.file for term in parse_reward(recipe.reward)),
        batches_rollouts=batches_rollouts(recipe),
        save_schedule=run.save_schedule,
        save_seconds=attempt.save_seconds,
        evaluation_schedule=run.evaluation_schedule,
    )
    config = OmegaConf.create(run.verl_with(attempt.settings).tree)
    settings = _settings_of_a_launch(run, attempt, ours) | _wrapped_reward(recipe, config, folder)
    apply_settings(config, locations(str(folder / "model"), folder / "data") | settings)
    _write_own_files(run, folder)
    return cast(JsonObject, OmegaConf.to_container(config))


def _settings_of_a_launch(run: Run, attempt: Attempt, ours: TrainerSettings) -> Settings:
    recipe = run.recipe
    folder = ours.folder
    scratch = Scratch(folder / "scratch")
    settings: Settings = {
        "+klrepro": ours.model_dump(mode="json"),
        "trainer.default_local_dir": str(scratch.checkpoints),
        "trainer.val_before_train": attempt.evaluates_first,
        f"{ROLLOUT}.agent.agent_loop_config_path": str(folder / "agent_loop.yaml"),
        # Ray would put the profiles among its own logs, which go with this folder.
        **{
            f"+{_NSIGHT}.{who}_nsight_options.o": str(scratch.profiles / f"{who}-%p")
            for who in ("controller", "worker")
        },
    }
    if attempt.step:
        settings |= {
            "trainer.resume_mode": "resume_path",
            "trainer.resume_from_path": str(scratch.checkpoint(attempt.step)),
        }
    if ours.takes_turns:
        settings[f"{ROLLOUT}.router_config_path"] = str(PACKAGE / "cpu/router.yaml")
    lacks_cuda_ipc = recipe.hardware.device == "cpu" and backend_of(recipe).uses_shared_memory
    if lacks_cuda_ipc and f"verl.{WEIGHT_BUCKET}" not in run.changes and (shape := read_shape(folder / "model")):
        # The bucket then lies in /dev/shm, and must hold the largest tensor. verl's is 2 GB for each rank.
        settings[WEIGHT_BUCKET] = math.ceil(4 * max(shape.matrices) / 2**20)
    return settings


def _wrapped_reward(recipe: Recipe, config: DictConfig, folder: Path) -> Settings:
    """Puts `verls_reward` around a function that the user gave to verl's own reward workers."""
    manager = config.reward.reward_manager
    if not has_a_function_for_verl(recipe) or manager.name not in WRAPPED_MANAGERS:
        return {}
    own = config.reward.custom_reward_function
    settings: Settings = {
        "reward.custom_reward_function.path": OUR_REWARDS,
        "reward.custom_reward_function.name": "verls_reward",
        "+reward.custom_reward_function.reward_kwargs.klrepro": {
            "folder": str(folder),
            "path": own.path,
            "name": own.name,
        },
    }
    if manager.source == "register" and manager.name == "dapo":
        settings["reward.reward_manager.source"] = "importlib"
        settings["reward.reward_manager.module.path"] = "pkg://klrepro.verl.runtime.dapo_rewards"
        settings["reward.reward_manager.name"] = "DapoWithEndings"
    return settings


def link_modules(recipe: Recipe, folder: Path) -> None:
    """Fills the folder from which verl imports the user's modules."""
    (folder / MODULES).mkdir()
    for name, target in modules_for_verl(recipe).items():
        (folder / MODULES / name).symlink_to(target.resolve())


def _write_own_files(run: Run, folder: Path) -> None:
    recipe = run.recipe
    if own_algorithm(recipe):
        OwnAlgorithm.copy_into(folder, recipe, run.verl.has_critic)
    digests: dict[str, str] = {}
    for kind, code in own_code(recipe).items():
        if kind not in own_algorithm(recipe):
            digests |= {str(path.absolute()): digest_of_file(path) for path in code.values()}
    write_json(folder / CODE_FILE, digests)
    write_atomically(folder / REWARD_FILE, recipe.reward)
    write_atomically(folder / GRADER_FILE, recipe.data.grader)
    link_modules(recipe, folder)
    (folder / "agent_loop.yaml").symlink_to(PACKAGE / "verl/runtime/agent_loop.yaml")


def driver_environment(run: Run, machine: Machine, folder: Path, cluster: str | None = None) -> dict[str, str]:
    """The driver's variables. On a cluster, the user sets the network and the token, and Ray gives out the cards."""
    needs = run.recipe.hardware
    environment = os.environ | worker_variables(run, machine, folder)
    environment = {name: value for name, value in environment.items() if name not in _AMD_VARIABLES}
    if cluster:
        return environment
    environment = {name: value for name, value in environment.items() if name not in _FOREIGN_VARIABLES}
    # Ray names its logical GPUs from this list. On the CPU, negative numbers keep any real ones out of sight.
    cards = [gpu.index for gpu in machine.gpus_for(needs)] or [str(-1 - rank) for rank in range(needs.ranks)]
    return {
        **environment,
        **isolation_environment(folder),
        "TMPDIR": str(folder),
        # Under Nsight, Ray starts whichever `python` comes first.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # nvidia-smi's order, in which the cards were chosen
        "CUDA_VISIBLE_DEVICES": ",".join(cards),
    }


def worker_variables(run: Run, machine: Machine, folder: Path) -> dict[str, str]:
    """What every process of a run needs, on any node."""
    needs = run.recipe.hardware
    backend = backend_of(run.recipe)
    threads = max(1, machine.cores // needs.ranks)
    variables = {
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "HF_HUB_OFFLINE": "1",  # the model and the data are on disk by now
        "TENSORBOARD_DIR": str(Scratch(folder / "scratch").tensorboard),
        "PYTHONUNBUFFERED": "1",
        "RAY_COLOR_PREFIX": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "WANDB_ERROR_REPORTING": "false",
        # By default it lies in the temporary folder, which goes with the launch.
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(_kernel_cache(folder))),
        **dict.fromkeys(_AMD_VARIABLES, ""),  # a cluster's workers inherit them from their nodes
        **variables_for_quick_imports(),
        **backend.environment(run.recipe),
    }
    variables["PYTHONPATH"] += f"{os.pathsep}{folder / MODULES}"
    if shares_prefixes(run.recipe):
        variables[SHARE_PREFIXES] = "1"
    if own_algorithm(run.recipe):
        variables[ALGORITHM_FOLDER] = str(folder)
    platform = "klrepro.cpu.plugin" if needs.device == "cpu" else None
    plug_ins = [name for name in (platform, backend.plug_in, os.environ.get("VERL_USE_EXTERNAL_MODULES")) if name]
    if plug_ins:
        variables["VERL_USE_EXTERNAL_MODULES"] = ",".join(plug_ins)
    if needs.device == "cpu":
        variables |= variables_for(arithmetic_of(run.recipe))
        return variables | thread_limits(run.recipe.running.threads or threads) | _cpu_variables()
    return variables | thread_limits(min(threads, _MAX_THREADS_BESIDE_GPUS)) | WITHOUT_STARTING_CUDA


def _kernel_cache(launch: Path) -> Path:
    """A folder for compiled kernels that torch can write to. A node's home may be read-only."""
    lasting = cache_folder() / "inductor"
    return lasting if os.access(nearest_existing(lasting), os.W_OK) else launch / "inductor"


def _cpu_variables() -> dict[str, str]:
    return {
        "VERL_DISABLE_FLASH_ATTN_CE": "1",  # where flash-attn is installed, verl would call its GPU kernel
        "TQ_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        **ALLOCATOR_VARIABLES,
    }


def log_header(run: Run, attempt: Attempt, machine: Machine) -> str:
    """The start of a launch's log, with what `klrepro audit` needs to know of its workload."""
    lines = [HIDES_TEST] if run.recipe.running.hide_test else []
    lines.append(f"verl version: {importlib.metadata.version('verl')}")
    lines += [f"GPU {gpu.index}: {gpu.name}" for gpu in machine.gpus_for(run.recipe.hardware)]
    lines.append(pprint.pformat(run.verl_with(attempt.settings).tree))
    return "\n".join(lines) + "\n"
