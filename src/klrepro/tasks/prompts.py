"""The templates that turn a question into a prompt."""

import re
from collections.abc import Mapping
from dataclasses import replace

from klrepro.tasks.problems import INSTRUCTION, Problem
from klrepro.util.errors import InputError, unknown_name

PROMPTS = {
    "verl": f"{{question}} {INSTRUCTION}",
    "boxed": "{question} Let's think step by step and put the final answer in \\boxed{}.",
}

# The first choice keeps LaTeX such as \boxed{answer} as it is.
_FIELD = re.compile(r"\\[a-zA-Z]{2,}\{\w*\}|\{(\w+)\}")


def fields_of(prompt: str) -> set[str]:
    """`prompt` is a name or a template."""
    if not (fields := {name.lower() for name in _FIELD.findall(PROMPTS.get(prompt, prompt)) if name}):
        raise InputError(f"The prompt '{prompt}' is not {' or '.join(PROMPTS)}, nor a template with {{question}}.")
    return fields


def fill(prompt: str, values: Mapping[str, str]) -> str:
    for name in fields_of(prompt) - set(values):
        raise InputError(f"In the prompt: {unknown_name('field', name, values)}")
    return _FIELD.sub(lambda found: values[found[1].lower()] if found[1] else found[0], PROMPTS.get(prompt, prompt))


def asked_with(prompt: str, problem: Problem, columns: Mapping[str, str] | None = None) -> Problem:
    """`problem` has verl's prompt. A worked example ends in the form that its prompt asks for."""
    text, solution = fill(prompt, {**(columns or {}), "question": problem.question}), problem.solution
    if "\\boxed" in PROMPTS.get(prompt, prompt):
        solution = re.sub(r"#### (\S+)$", r"\\boxed{\1}", solution)
    return replace(problem, prompt=text, solution=solution)


def recorded_prompt(prompt: str) -> str:
    """For a manifest and the protocol, which give verl's as what follows the question."""
    return PROMPTS.get(prompt, prompt).removeprefix("{question} ")
