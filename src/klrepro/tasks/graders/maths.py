"""Answers in LaTeX, compared by math-verify."""

import multiprocessing
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache
from typing import Any

from klrepro.tasks.graders.base import Grade, Grader, Sample, last_box, single_text

_REACH = 2000  # characters at the end in which an answer without a box is looked for


class MathGrader(Grader):
    name = "math"
    summary = "Strict needs the answer in the last \\boxed{}, and lenient takes it in any form. math-verify compares."
    instruction = "Let's think step by step and output the final answer within \\boxed{}."  # verl's, for MATH

    def read_gold(self, value: Any) -> str:
        text = single_text(value)
        text = last_box(text) or text
        return text.strip("$").strip() if text.startswith("$") and text.endswith("$") else text

    def grade(self, sample: Sample) -> Grade:
        if threading.current_thread() is threading.main_thread():
            return _grade(sample.output, sample.gold)
        return _helper().submit(_grade, sample.output, sample.gold).result()

    def in_format(self, gold: str) -> str:
        return f"\\boxed{{{gold}}}"


@cache
def _helper() -> ProcessPoolExecutor:
    """math-verify's time limit is a signal, which only a process's main thread can have."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _grade(output: str, gold: str) -> Grade:
    from math_verify import parse, verify

    boxed = last_box(output)
    if boxed:
        said = _parse_latex(boxed)
    else:
        marked = re.findall(r"#### (.+)", output[-_REACH:])
        said = (marked and parse(f"${marked[-1].strip('$ ')}$")) or parse(output[-_REACH:])
    is_right = bool(boxed and _spelling(boxed) == _spelling(gold)) or bool(verify(_parse_latex(gold), said))
    answer = gold if is_right else str(said[-1]) if said else boxed
    return Grade(strict=is_right and bool(boxed), lenient=is_right, in_format=bool(boxed), answer=answer)


@lru_cache(maxsize=4096)
def _parse_latex(latex: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    return parse(f"$\\boxed{{{latex}}}$", [LatexExtractionConfig(boxed_match_priority=0)])


def _spelling(latex: str) -> str:
    """For what math-verify cannot parse."""
    return re.sub(r"\s|\\[!,;]|\\left|\\right", "", latex)
