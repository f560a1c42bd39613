"""Lays out what the driver needs on this machine: a private folder, verl's config and the environment."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from klrepro.files import write_json
from klrepro.hardware import Machine
from klrepro.recipe.compose import VerlConfig, apply_settings
from klrepro.recipe.plan import Run
from klrepro.recipe.translate import ROLLOUT, locations
from klrepro.train.local_ray import isolation_environment

CONFIG_FILE = "config.json"
CAUSE_FILE = "cause.txt"

# Ray's sockets go below this folder, and a socket's path may have only 107 bytes.
_USABLE_TEMPORARY_FOLDER = re.compile(r"[\w/.-]{1,22}", re.ASCII)
# What would tie this run to somebody else's Ray, or to the ranks of a surrounding job.
_FOREIGN_VARIABLES = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR", "RANK")
_MAX_THREADS_BESIDE_GPUS = 8


@contextmanager
def launch_folder(run: Run, stop_token_ids: Sequence[int], links: Mapping[str, Path]) -> Iterator[Path]:
    """`links` names the model, data, record and checkpoints folders.

    verl reaches them through links in here, so no character in a user's path can trouble Hydra, Ray or datasets.
    """
    usual = tempfile.gettempdir()
    parent = usual if _USABLE_TEMPORARY_FOLDER.fullmatch(usual) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="klr-", dir=parent, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for link, target in links.items():
            (folder / link).symlink_to(target.resolve())
        write_json(folder / CONFIG_FILE, launch_config(run, stop_token_ids, folder))
        yield folder


def launch_config(run: Run, stop_token_ids: Sequence[int], folder: Path) -> VerlConfig:
    config = OmegaConf.create(run.verl)
    ours: dict[str, Any] = {
        "record": str(folder / "record"),
        "data": str(folder / "data"),
        "steps": run.steps,
        "stop_token_ids": list(stop_token_ids),
        "kl": run.recipe.kl.model_dump(),
    }
    settings = {
        "+klrepro": ours,
        "trainer.default_local_dir": str(folder / "checkpoints"),
        f"{ROLLOUT}.agent.agent_loop_config_path": str(folder / "agent_loop.yaml"),
    }
    apply_settings(config, locations(str(folder / "model"), folder / "data") | settings)
    (folder / "agent_loop.yaml").symlink_to(Path(__file__).with_name("agent_loop.yaml"))
    return cast(VerlConfig, OmegaConf.to_container(config))


def driver_environment(run: Run, machine: Machine, folder: Path) -> dict[str, str]:
    needs = run.recipe.hardware
    threads = max(1, machine.cores // needs.ranks)
    environment = {name: value for name, value in os.environ.items() if name not in _FOREIGN_VARIABLES}
    environment |= isolation_environment(folder) | {
        "TMPDIR": str(folder),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "PYTHONUNBUFFERED": "1",
        "RAY_COLOR_PREFIX": "0",
    }
    if needs.device == "cpu":
        return environment | _thread_limits(threads) | _cpu_variables(needs.ranks)
    cards = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # nvidia-smi's order, in which the cards were chosen
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.index for gpu in machine.gpus_for(needs)),
    }
    return environment | _thread_limits(min(threads, _MAX_THREADS_BESIDE_GPUS)) | cards


def _cpu_variables(ranks: int) -> dict[str, str]:
    plug_ins = filter(None, ["klrepro.cpu.plugin", os.environ.get("VERL_USE_EXTERNAL_MODULES")])
    return {
        "VERL_USE_EXTERNAL_MODULES": ",".join(plug_ins),
        # Ray names its logical GPUs from this list. Negative numbers keep any real ones out of sight.
        "CUDA_VISIBLE_DEVICES": ",".join(str(-1 - rank) for rank in range(ranks)),
        "VERL_DISABLE_FLASH_ATTN_CE": "1",  # where flash-attn is installed, verl would call its GPU kernel
        "TQ_NUM_THREADS": "1",
    }


def _thread_limits(threads: int) -> dict[str, str]:
    # Snakemake sets these to the whole job's cores, which every rank would then take.
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
