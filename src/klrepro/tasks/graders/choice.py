"""Answers that are the letter of a choice."""

import re
from typing import Any

from klrepro.tasks.graders.base import GoldError, Grade, Grader, Sample, after_the_mark, single_text

_MARKER = r"(?:####|\\boxed|<answer>|(?i:answer)\**(?: is| would be| should be|:)|(?i:correct (?:choice|option) is))"
_LETTER = r"[\s*$:(\[{]{0,6}(?:\\text\w{0,2}\{\(?)?(?:(?i:option|choice) \(?)?([A-Z])(?![\w'\u2019])"
_NO_WORD = r"(?!(?<=[AI]) (?!is\b|because\b|since\b)[a-z])"  # as in 'A cat' or 'I think'
# From the most explicit to the least. Within one kind, the last counts.
_STATEMENTS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        _MARKER + _LETTER + _NO_WORD,
        r"(?:####|(?i:answer)(?: is|:)) \(?([a-z])\)?\.?$",
        r"\b([A-Z])\)?\** is (?:the )?(?:correct|right|answer)\b",
        r"\A\W{0,4}([A-Za-z])\W{0,4}\Z",
        r"^\W{0,4}([A-Z])\W{0,4}\Z",
    )
]
_NAMED = re.compile(
    r"\(([A-Z])\)|^\W{0,2}([A-Z])[.):]\s|\b(?i:option|choice|choose|pick|select) ([A-Z])\b", re.MULTILINE
)


class ChoiceGrader(Grader):
    name = "choice"
    summary = "Strict needs only the choice's letter after '#### '. Lenient takes the letter in any form."
    instruction = 'Let\'s think step by step and output the letter of the final answer after "####".'

    def read_gold(self, value: Any) -> str:
        if not (found := re.fullmatch(r"\(?([A-Za-z])[).]?", single_text(value))):
            raise GoldError("is not the letter of a choice. A number could count from 0 or from 1, so write A, B or C.")
        return found[1].upper()

    def grade(self, sample: Sample) -> Grade:
        marked = re.fullmatch(r"\(?([A-Z])\)?\.?", after_the_mark(sample.output) or "")
        said = marked[1] if marked else _letter_in(sample.output.strip())
        return Grade(bool(marked) and said == sample.gold, said == sample.gold, bool(marked), said)

    def in_format(self, gold: str) -> str:
        return f"#### {gold}"


def _letter_in(text: str) -> str | None:
    for pattern in _STATEMENTS:
        if found := list(pattern.finditer(text)):
            is_hedged = re.match(r"\)?(?: or | and |, ?|/)\(?[A-Z]\b(?! [a-z])", text[found[-1].end() :])
            return None if is_hedged else found[-1][1].upper()
    named = {"".join(groups) for groups in _NAMED.findall(text)}
    return named.pop() if len(named) == 1 else None  # one that lists the choices has made none
