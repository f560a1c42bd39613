"""Tells the runs in one file apart. A run that resumes stays one run."""

from collections.abc import Iterable, Iterator

from klrepro.audit.lines import Message

_MODEL = "actor_rollout_ref.model.path"
_FIRST_STEP = 1  # or 0, in the oldest versions

Launch = list[Message]


def split_runs(stream: Iterable[Message]) -> list[Launch]:
    runs: list[Launch] = []
    for launch in _launches(stream):
        if any(message.kind != "config" for message in launch):  # or else it failed as it started
            if runs and _resumes(launch, runs[-1]):
                runs[-1] += launch
            else:
                runs.append(launch)
    return runs


def _launches(stream: Iterable[Message]) -> Iterator[Launch]:
    """One begins where verl prints its config, or where the steps begin again."""
    launch: Launch = []
    trained = -1  # the place of the last training step
    for message in stream:
        cut = len(launch) if message.kind == "config" else None
        if message.trained and trained >= 0 and message.step <= min(_FIRST_STEP, launch[trained].step):
            opening = (at for at in range(trained + 1, len(launch)) if _opens(launch[at]))
            is_printed_twice = trained == len(launch) - 1 and repr(message) == repr(launch[trained])
            cut = None if is_printed_twice else next(opening, len(launch))
        if cut is not None:
            yield launch[:cut]
            launch, trained = launch[cut:], -1
        trained = len(launch) if message.trained else trained
        launch.append(message)
    yield launch


def _opens(message: Message) -> bool:
    return message.kind == "initial" or (message.kind == "step" and not message.step)


def _resumes(launch: Launch, run: Launch) -> bool:
    first = next((message for message in launch if message.kind == "step"), None)
    models = {str(message.config.get(_MODEL)) for message in run + launch if message.config}
    return bool(first and first.step > _FIRST_STEP * bool(first.trained)) and len(models) < 2
