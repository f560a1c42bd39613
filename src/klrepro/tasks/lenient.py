"""Finds a model's final answer in whatever form it came, and compares it with the gold as a number.

It finds where the answer to this question ends, and takes the most explicit statement up to there. The gold plays no
part in that, and time is linear in length.
"""

import functools
import re
from collections.abc import Callable
from fractions import Fraction

from klrepro.tasks.answer_end import own_problem, standing_statements, without_loop
from klrepro.tasks.notations import with_plain_numbers
from klrepro.tasks.numerals import plain, values_in
from klrepro.tasks.statements import Marking, find_statements
from klrepro.tasks.unmarked import unmarked_answer

_THOUGHT_ENDS = re.compile(r"</(think|thinking|thought|reasoning|scratchpad)>")

Reader = Callable[[str], Fraction | None]


def lenient_answer(output: str) -> Fraction | None:
    return read_answer(with_plain_numbers(output), unmarked_answer)


def lenient_score(output: str, gold: str) -> bool:
    answer = lenient_answer(output)
    return answer is not None and answer == gold_value(gold)


def read_answer(output: str, read_unmarked: Reader) -> Fraction | None:
    """What a model only thought counts only if it then gave no number."""
    text = plain(output)
    closed = _THOUGHT_ENDS.search(text) if "</" in text else None
    if not closed:
        return _answer(text, read_unmarked)
    thought, reply = text[: closed.start()], text[closed.end() :]
    before, opened, _ = thought.partition(f"<{closed[1]}>")  # the prompt may have opened it
    if opened and (any(find_statements(before)) or "=" in before):  # the answer came first, so this is an afterthought
        return _answer(text, read_unmarked)
    answer = _answer(reply.strip(), read_unmarked)
    return _answer(thought, read_unmarked) if answer is None else answer


@functools.lru_cache(maxsize=4096)
def gold_value(gold: str) -> Fraction | None:
    return next(iter(values_in(plain(gold))), None)


def _answer(text: str, read_unmarked: Reader) -> Fraction | None:
    text = own_problem(without_loop(text))
    if statements := standing_statements(text):
        return max(reversed(statements), key=lambda each: min(each.marking, Marking.BOX)).value
    return read_unmarked(text)
