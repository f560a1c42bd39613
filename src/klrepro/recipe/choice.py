"""Which study to run on this machine, and why."""

from collections.abc import Mapping
from typing import Any

from klrepro.errors import InputError
from klrepro.hardware import HOW_TO_STAY_ON_THE_CPU, Machine, describe_needs
from klrepro.recipe.load import load_recipe, load_study, parse_settings
from klrepro.recipe.schema import Hardware

_LARGEST_FIRST = ("paper", "origin", "pilot", "mini")
_DEFAULTS = ("paper", "origin", "mini")  # pilot is slow, so it runs only by name


def choose_study(asked: str | None, settings: Mapping[str, Any], machine: Machine) -> tuple[str, str]:
    """The study's name and the reason for it. A study that the machine cannot hold is refused."""
    has = f"This machine has {machine.describe()}."
    if asked is not None:
        needs = _needs(asked, settings)
        if machine.fits(needs):
            return asked, f"You asked for it. {has}"
        raise InputError(f"The study '{asked}' needs {describe_needs(needs)}. {has}\n{_instead(asked, machine)}")

    if machine.gpu_fault and not machine.fits(_needs(_DEFAULTS[0], settings)):  # a smaller study would hide the fault
        raise InputError(f"{has}\nMend that, or name a study with study=NAME. {HOW_TO_STAY_ON_THE_CPU}")
    too_large: list[str] = []
    for name in _DEFAULTS:
        needs = _needs(name, settings)
        if machine.fits(needs):
            return name, " ".join([f"It is the largest that fits. {has}", *too_large])
        too_large.append(f"'{name}' needs {describe_needs(needs)}.")
    raise InputError(" ".join([f"No study fits. {has}", *too_large]))


def _instead(asked: str, machine: Machine) -> str:
    smaller = [
        f"With {name}, pass set='{settings}'.\n"
        for name, settings in load_study(asked, {}).smaller_machines.items()
        if machine.fits(_needs(asked, parse_settings(settings.split())))
    ]
    fitting = [f"study={name}" for name in _LARGEST_FIRST if machine.fits(_needs(name, {}))]
    return "".join(smaller) + (f"What would run here: {', '.join(fitting)}." if fitting else "No study would run here.")


def _needs(name: str, settings: Mapping[str, Any]) -> Hardware:
    study = load_study(name, settings)
    return load_recipe(study, study.arms[0], settings).hardware
