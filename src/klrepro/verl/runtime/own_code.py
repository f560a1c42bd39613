"""A user's code in a run: enters the advantage and the loss in verl's registries, and notices an edit."""

import os
from functools import partial
from pathlib import Path

from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_file, read_json, write_atomically
from klrepro.verl.config.translate import OWN_ADVANTAGE, OWN_LOSS
from klrepro.verl.launch import ALGORITHM_FOLDER, CODE_FILE, REWARD_FAILURE_FILE
from klrepro.verl.metrics import disguised
from klrepro.verl.own_algorithm import OwnAlgorithm
from klrepro.verl.runtime.own_calls import register_advantage, register_loss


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
        function, _ = algorithm.load(kind)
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
