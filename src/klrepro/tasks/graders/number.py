"""Answers that are one number: verl's GSM8K rule, and our lenient scorer."""

import re
from decimal import Decimal
from typing import Any

from klrepro.tasks import SCORER_VERSION, lenient, lenient_v1, lenient_v2
from klrepro.tasks.graders.base import GoldError, Grade, Grader, Sample, single_text
from klrepro.tasks.problems import INSTRUCTION
from klrepro.tasks.strict import strict_answer

# By scorer version. The strict rule is verl's, and is the same in all.
LENIENT = {1: lenient_v1, 2: lenient_v2, 3: lenient}

_GROUPING = r"[, \u00a0\u202f]"
_DIGITS = rf"(?:[1-9]\d{{0,2}}(?:{_GROUPING}\d{{3}})+|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d\d?)?"
_GOLD = re.compile(
    rf"'?(?:\$(?=-))?(?P<sign>[-+]?)\$?(?P<digits>{_DIGITS})\$?(?: \([^\d()]{{1,40}}\))?",  # as in 11 (fruits)
    re.ASCII,
)
_MAX_GOLD_LENGTH = 80


class NumberGrader(Grader):
    name = "number"
    version = SCORER_VERSION
    summary = "Strict is verl's rule: the number must follow '#### '. Lenient takes the final answer in any form."
    instruction = INSTRUCTION

    def read_gold(self, value: Any) -> str:
        """In its shortest form, since the strict score compares text."""
        text = single_text(value).replace("\N{MINUS SIGN}", "-")
        text = text[1:-1].strip() if text.startswith("[") and text.endswith("]") else text
        if len(text) > _MAX_GOLD_LENGTH or not (found := _GOLD.fullmatch(text)):
            raise GoldError("is not a number such as 18, -2.5 or 1,200. Other kinds of answer need another grader.")
        text = f"{Decimal(found['sign'] + re.sub(_GROUPING, '', found['digits'])):zf}"
        return text.rstrip("0").removesuffix(".") if "." in text else text

    def grade(self, sample: Sample) -> Grade:
        marked, said = strict_answer(sample.output), lenient.lenient_answer(sample.output)
        return Grade(
            strict=marked == sample.gold.replace(",", ""),
            lenient=said is not None and said == lenient.gold_value(sample.gold),
            in_format=marked is not None,
            answer=None if said is None else str(said),
        )

    def in_format(self, gold: str) -> str:
        return f"#### {gold}"
