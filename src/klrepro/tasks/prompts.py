"""The templates that turn a question into a prompt."""

import re
from collections.abc import Mapping
from dataclasses import replace

from klrepro.tasks.problems import INSTRUCTION, Problem
from klrepro.util.errors import InputError, unknown_name
from klrepro.util.tables import column_name

PROMPTS = {
    "verl": f"{{question}} {INSTRUCTION}",
    "boxed": "{question} Let's think step by step and put the final answer in \\boxed{}.",
}

_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
# The first two choices keep LaTeX as it is, such as \frac{a}{b} and x^{n}.
_FIELD = re.compile(
    rf"\\[a-zA-Z]{{2,}}(?:\[\w*\])?(?:{_GROUP})+|(?<=[^\W_]|[)}}])[\^_]{_GROUP}|\{{(\w(?:[\w .-]*\w)?)\}}"
)


def fields_of(prompt: str) -> set[str]:
    """`prompt` is a name or a template."""
    if not (fields := {column_name(name) for name in _FIELD.findall(PROMPTS.get(prompt, prompt)) if name}):
        raise InputError(f"The prompt '{prompt}' is not {' or '.join(PROMPTS)}, nor a template with {{question}}.")
    return fields


def fill(prompt: str, values: Mapping[str, str]) -> str:
    for name in fields_of(prompt) - set(values):
        raise InputError(f"In the prompt: {unknown_name('field', name, values)}")
    template = PROMPTS.get(prompt, prompt)
    return _FIELD.sub(lambda found: values[column_name(found[1])] if found[1] else found[0], template)


def asked_with(
    prompt: str, problem: Problem, columns: Mapping[str, str] | None = None, instruction: str = INSTRUCTION
) -> Problem:
    """`instruction` is the grader's, for the prompt 'verl'. A worked example ends as its prompt asks."""
    solution = problem.solution
    if prompt == "verl":
        gap = " " if instruction and not problem.question.endswith("\n") else ""
        text = problem.question + gap + instruction
    else:
        text = fill(prompt, {**(columns or {}), "question": problem.question})
    if "\\boxed" in PROMPTS.get(prompt, prompt):
        solution = re.sub(r"#### (\S+)$", r"\\boxed{\1}", solution)
    return replace(problem, prompt=text, solution=solution, info={"question": problem.question} | problem.info)


def recorded_prompt(prompt: str, instruction: str = INSTRUCTION) -> str:
    """For a manifest and the protocol, which give verl's as what follows the question."""
    return instruction if prompt == "verl" else PROMPTS.get(prompt, prompt).removeprefix("{question} ")
