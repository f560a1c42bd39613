"""The lenient scorer's version 2, for studies that began with it. It must never judge an answer differently."""

from fractions import Fraction

from klrepro.tasks.answer_end import without_afterword
from klrepro.tasks.lenient import gold_value, read_answer
from klrepro.tasks.statements import last_claim


def lenient_answer(output: str) -> Fraction | None:
    return read_answer(output, lambda text: last_claim(without_afterword(text)))


def lenient_score(output: str, gold: str) -> bool:
    answer = lenient_answer(output)
    return answer is not None and answer == gold_value(gold)
