"""Finds all the faulty settings of a study, where a plan stops at the first."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from klrepro.plan.runs import Plan, make_plan
from klrepro.util.errors import InputError

_MOST_FAULTS = 200
# How an error names the setting that it is about.
_KEY = re.compile(r"Unknown key '\+?([^']+)'|\bverl\.\+?([\w.]*\w)|^In [^:]*: ([\w.]+): ")


@dataclass(frozen=True)
class Faults:
    by_key: dict[str, str]
    other: str | None
    """One that is no single setting's, and that ended the search."""
    plan: Plan | None
    """Without the faulty settings."""


def find_faults(study: str, settings: Mapping[str, Any]) -> Faults:
    """Each faulty setting is left out, and the plan is made again."""
    by_key: dict[str, str] = {}
    while len(by_key) < _MOST_FAULTS:
        try:
            return Faults(by_key, None, make_plan(study, settings, by_key))
        except InputError as error:
            message = str(error)
        if message in by_key.values():  # leaving that key out did not help
            return Faults({key: each for key, each in by_key.items() if each != message}, message, None)
        if not (found := _KEY.search(message)) or (key := found[1] or found[3] or f"verl.{found[2]}") in by_key:
            return Faults(by_key, message, None)
        by_key[key] = message
    return Faults(by_key, "There may be more.", None)


def plan_naming_all_faults(study: str, settings: Mapping[str, Any]) -> Plan:
    faults = find_faults(study, settings)
    messages = [*faults.by_key.values(), *filter(None, [faults.other])]
    if faults.plan and not messages:
        return faults.plan
    if len(messages) == 1:
        raise InputError(messages[0])
    raise InputError(f"There are {len(messages)} faults:" + "".join(f"\n- {message}" for message in messages))
