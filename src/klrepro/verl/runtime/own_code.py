"""A user's code in a run: enters the advantage and the loss in verl's registries, and notices an edit."""

import inspect
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_file, read_json, write_atomically
from klrepro.verl.config.translate import OWN_ADVANTAGE, OWN_LOSS
from klrepro.verl.launch import ALGORITHM_FOLDER, CODE_FILE, REWARD_FAILURE_FILE
from klrepro.verl.metrics import disguised
from klrepro.verl.own_algorithm import OwnAlgorithm
from klrepro.verl.runtime.own_calls import (
    ADVANTAGE_ARGUMENTS,
    LOSS_ARGUMENTS,
    CheckedFunction,
    register_advantage,
    register_loss,
)


def load_own(algorithm: OwnAlgorithm, kind: str) -> tuple[CheckedFunction, list[str]]:
    """Runs the file. Returns the function, and those of the parameters that it names."""
    function = algorithm.functions[kind]
    title = f"The {kind} {function.file.name}:{function.name}"
    if taken := algorithm.parameters.keys() & {*ADVANTAGE_ARGUMENTS, *LOSS_ARGUMENTS}:
        raise InputError(f"The parameter '{min(taken)}' has the name of one of the batch's tensors. Rename it.")
    offered = [*(ADVANTAGE_ARGUMENTS if kind == "advantage" else LOSS_ARGUMENTS), *algorithm.parameters]
    try:
        loaded = function.load(kind, offered)
        if kind == "advantage" and not algorithm.has_critic:
            values = inspect.signature(loaded.function).parameters.get("values")
            if values and values.default is values.empty:
                raise InputError(f"{title} takes 'values', which only a critic gives. Set algorithm=ppo.")
            loaded = replace(loaded, argument_names=[name for name in loaded.argument_names if name != "values"])
    except InputError as error:  # the user does not know the copy's folder
        raise InputError(str(error).replace(f"{function.file.parent}/", "")) from error
    checked = CheckedFunction(title, lambda tensors: loaded({**tensors, **algorithm.parameters}))
    return checked, [name for name in algorithm.parameters if name in loaded.argument_names]


def register_own(kind: str) -> None:
    """Registers the run's 'advantage' or 'loss' in this process, if that is the user's."""
    if ALGORITHM_FOLDER not in os.environ:
        return
    folder = Path(os.environ[ALGORITHM_FOLDER])
    algorithm = OwnAlgorithm.read(folder)
    if kind not in algorithm.functions:
        return
    # With this file the supervisor knows that a restart would be in vain.
    note_failure = partial(write_atomically, folder / REWARD_FAILURE_FILE)
    try:
        function, _ = load_own(algorithm, kind)
    except InputError as error:
        note_failure(str(error))
        raise
    function.on_failure = note_failure
    if kind == "advantage":
        register_advantage(OWN_ADVANTAGE, function)
    else:
        register_loss(OWN_LOSS, function, disguised)


def check_code_unchanged(folder: Path) -> None:
    """Refuses code that was edited while the launch's processes were loading it, each in its own time."""
    for name, digest in read_json(folder / CODE_FILE).items():
        if not Path(name).is_file() or digest_of_file(Path(name)) != digest:
            raise InputError(f"{name} was changed while the run started. Undo the edit, and run the command again.")
