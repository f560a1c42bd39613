"""The interface of a grader, and the steps that several graders share."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from klrepro.tasks.problems import Problem
from klrepro.tasks.thoughts import reply_of
from klrepro.util.cores import usable_cores
from klrepro.util.errors import InputError

_STATED = re.compile(
    r"(?i:answer)[*\"]{0,2}(?: is\b:?|:)"
    r"(?:\*\*(?=\s))?"  # the end of a label in bold
    r"(?=\s*([^\n]{1,1000}))"  # in a lookahead, so that a later statement on the same line is found too
)


@dataclass(frozen=True)
class Grade:
    strict: bool
    """The answer is right, and in the format that was asked for."""
    lenient: bool
    """The answer is right, in any form."""
    in_format: bool
    answer: str | None = None
    """What the output says, in one spelling, for the majority vote."""
    timed_out: bool = False
    """The grader gave up, so the answer counts as wrong. On a faster machine it might not."""

    def vote(self, score: str, output: str) -> str | None:
        """Returns what the output votes for. Without an `answer`, as for code, only equal outputs vote together."""
        if score == "strict" and not self.in_format:
            return None
        return self.answer or output.strip() or None


class Ending(NamedTuple):
    """Where and why a generated answer ended. A user's reward may name each field as an argument."""

    response_length: int
    """The answer's tokens, with its stop token. A step's mean length in the record is the mean of these."""
    finish_reason: Literal["stop", "length"]
    """It is 'length' only for an answer that was cut off, and not for one whose last allowed token is a stop token."""


@dataclass(frozen=True)
class Sample:
    """One output of a model, and what is known of its problem."""

    output: str
    gold: str
    prompt: str = ""
    id: str = ""
    split: str = "train"
    seed: int = 0
    """Each sample has its own seed, so that a random reward repeats with its run."""
    source: str = ""
    """The name of the problem's data set. A user's function gets it as `data_source`."""
    info: dict[str, Any] = field(default_factory=dict, compare=False)
    """The problem's other fields, which the user chose. A user's function gets them as `extra_info`."""
    grade: Grade | None = None
    """What the task's grader gave. Without it, a reward takes the answer for a number."""
    ending: Ending | None = None
    """Only rewards read it. A grade must follow from the text, since stored answers are graded again."""

    @classmethod
    def of(cls, problem: Problem, output: str, split: str = "train", seed: int = 0) -> "Sample":
        return cls(output, problem.gold, problem.prompt, problem.id, split, seed, problem.source, problem.info)


class GoldError(InputError):
    """A grader cannot use a gold. The message completes a sentence that begins 'the gold X'."""


class Grader:
    """Judges one kind of answer."""

    name: str
    version: int | str = 1
    """Raise it with SCORER_VERSION whenever any answer would be graded differently, and keep the old in earlier.py."""
    summary: str
    """How it grades, in the words that reports and `klrepro list` show."""
    instruction: str
    """What follows a question in the usual prompt."""
    runs_code: bool = False
    """`verify` uses a grader that runs code only when asked to."""
    can_time_out: bool = False

    def read_gold(self, value: Any) -> str:
        """Turns a cell of a user's file into the text that records hold, or raises GoldError."""
        raise NotImplementedError

    def faulty_golds(self, golds: Sequence[str]) -> Mapping[str, str]:
        """Finds faults that take too long to find one at a time. It maps each gold to the message of a GoldError."""
        return {}

    def grade(self, sample: Sample) -> Grade:
        raise NotImplementedError

    def grade_all(self, samples: Sequence[Sample]) -> list[Grade]:
        return [self.grade(sample) for sample in samples]

    def reply_of(self, output: str) -> str:
        """Returns the part of the output that is graded."""
        return reply_of(output)

    def in_format(self, gold: str) -> str:
        """Returns a right answer's last line, or nothing if that does not follow from the gold."""
        return ""

    def check_ready(self) -> None:
        """Refuses a machine on which it cannot grade."""


def timed_out_note(count: int) -> str:
    return f"Answers that ran out of the grader's time, and count as wrong: {count:,}."


def on_every_core(grade: Callable[[Sample], Grade], samples: Sequence[Sample]) -> list[Grade]:
    """Grades in threads, which helps only a grader whose work is done in other processes."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(grade, samples))


def single_text(value: Any) -> str:
    """Reads a gold of one value. A list of one stands for its item, and a solution for what follows its ####."""
    value = unwrapped(value)
    if isinstance(value, list | dict | bytes):
        raise GoldError(f"holds a {type(value).__name__}, and should be one value.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).rpartition("####")[2].strip()
    if not text:
        raise GoldError("is empty.")
    return text


def unwrapped(value: Any) -> Any:
    """Returns the item of a list of one, at any depth, and any other value as it is."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def after_the_mark(output: str) -> str | None:
    """Returns the rest of the line after the last '#### '."""
    _, mark, rest = output.rpartition("#### ")
    if not mark:
        return None
    return rest.partition("\n")[0].strip() or None


def stated_answer(reply: str) -> str | None:
    """Returns the rest of the line after the last 'Answer:' or 'the answer is', or what the last <answer> holds."""
    _, tag, rest = reply.rpartition("<answer>")
    tagged = rest.partition("</answer>")[0].strip() if tag else None
    stated = _STATED.findall(tagged or reply)
    return stated[-1].strip() if stated else tagged


def last_box(text: str) -> str | None:
    """Returns what the last \\boxed holds, if it is closed."""
    _, box, rest = text.replace("\\fbox", "\\boxed").rpartition("\\boxed")
    if not box:
        return None
    if rest.lstrip().startswith("{"):
        return _inside_first_braces(rest.lstrip())
    if rest.startswith(" ") and "$" in rest:  # as in '$\boxed 5$'
        return rest.partition("$")[0].strip()
    return None


def _inside_first_braces(latex: str) -> str | None:
    depth = 0
    for place, char in enumerate(latex):
        if char in "{}" and latex[place - 1 : place] != "\\":
            depth += 1 if char == "{" else -1
            if depth == 0:
                return latex[1:place].strip()
    return None
