"""Has the arms' own advantages and losses, and verl's plug-ins, tried before anything is trained.

That takes another process: this one must not import torch before its arithmetic is chosen, and the code may hang.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from klrepro.machine.quick_imports import variables_for_quick_imports
from klrepro.spec.own_files import own_algorithm
from klrepro.util.errors import InputError
from klrepro.util.files import JsonObject, digest_of_value, write_atomically
from klrepro.verl.config.keys import has_verl, verl_table
from klrepro.verl.config.run import Run
from klrepro.verl.config.translate import ESTIMATOR, LOSS_MODE
from klrepro.verl.config.values import REWARD_MANAGER, external_libs
from klrepro.verl.launch import MODULES, link_modules
from klrepro.verl.own_algorithm import OwnAlgorithm

TRIAL_FILE = "trial.json"
OUTCOME_FILE = "outcome.json"
PATIENCE_SECONDS = 180  # most of it for the imports, on a cluster's shared disk


class Trial(BaseModel):
    """What is to be tried for one arm, besides its `OwnAlgorithm`."""

    samples: int
    has_critic: bool
    config: JsonObject | None = None
    """verl's, if plug-ins are to be tried. The fields below are about those."""
    modules: list[str] = []
    estimator: str | None = None
    loss: str | None = None
    reward_manager: str | None = None


class TrialOutcome(BaseModel):
    fault: str | None = None
    parameters: list[str] = []
    """Those that the arm's functions name."""


def try_algorithms(runs: Sequence[Run]) -> None:
    """Refuses a function that fails on a small batch, and a parameter that none names. `runs` has one of each arm."""
    if not has_verl():
        return
    # A registry takes a name only once, so arms share a process only if they load the same plug-ins.
    by_plug_ins: dict[str, list[Run]] = {}
    for run in runs:
        if own_algorithm(run.recipe) or _needs_plug_ins(run):
            plug_ins = digest_of_value([run.recipe.verl_sha256, external_libs(run.verl.flat)])
            by_plug_ins.setdefault(plug_ins, []).append(run)
    named: set[str] = set()
    for alike in by_plug_ins.values():
        for outcome in _outcomes(alike):
            named.update(outcome.parameters)
    for run in runs:
        for name in run.recipe.parameters:
            if name not in named:
                raise InputError(f"No function names the parameter '{name}' of the arm {run.arm}. Is it misspelt?")


def _needs_plug_ins(run: Run) -> bool:
    """Tells whether a setting loads a plug-in, or names what only a plug-in can have registered."""
    if run.recipe.eval_only:
        return False
    trial = _trial_of_plug_ins(run)
    table = verl_table()
    is_verls = (
        trial.estimator in (None, *table.estimators)
        and trial.loss in (None, *table.losses)
        and trial.reward_manager is None
    )
    return bool(trial.modules) or not is_verls


def _trial_of_plug_ins(run: Run) -> Trial:
    config = run.verl.flat
    own = own_algorithm(run.recipe)
    manager = str(config[f"{REWARD_MANAGER}.name"])
    is_looked_up = config[f"{REWARD_MANAGER}.source"] == "register"
    return Trial(
        samples=run.verl.samples_a_prompt,
        has_critic=run.verl.has_critic,
        config=run.verl.tree,
        modules=external_libs(config),
        estimator=None if "advantage" in own else str(config[ESTIMATOR]),
        loss=None if "loss" in own else str(config[LOSS_MODE]),
        reward_manager=manager if is_looked_up and manager not in verl_table().choices["reward_manager"] else None,
    )


def _outcomes(runs: Sequence[Run]) -> list[TrialOutcome]:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        link_modules(runs[0].recipe, root)
        folders = [root / str(number) for number in range(len(runs))]
        for run, folder in zip(runs, folders, strict=True):
            _lay_out(run, folder)
        ending = _perform(root, folders)
        outcomes = []
        for run, folder in zip(runs, folders, strict=True):
            if not (folder / OUTCOME_FILE).exists():
                raise InputError(f"The trial of the advantage and the loss of the arm {run.arm} {ending}")
            outcome = TrialOutcome.model_validate_json((folder / OUTCOME_FILE).read_bytes())
            if outcome.fault:
                raise InputError(f"In the arm {run.arm}: {outcome.fault}")
            outcomes.append(outcome)
        return outcomes


def _lay_out(run: Run, folder: Path) -> None:
    OwnAlgorithm.copy_into(folder, run.recipe, run.verl.has_critic)
    trial = Trial(samples=run.verl.samples_a_prompt, has_critic=run.verl.has_critic)
    if _needs_plug_ins(run):
        trial = _trial_of_plug_ins(run)
    write_atomically(folder / TRIAL_FILE, trial.model_dump_json())


def _perform(root: Path, folders: Sequence[Path]) -> str:
    """Runs the trials, and says how the process ended."""
    environment = os.environ | variables_for_quick_imports() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] += f"{os.pathsep}{root / MODULES}"
    command = [sys.executable, "-P", "-m", "klrepro.verl.runtime.trial", *map(str, folders)]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"gave no result in {PATIENCE_SECONDS} s. Does one of them hang?"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"ended with exit code {done.returncode}. {last_words}".strip()
