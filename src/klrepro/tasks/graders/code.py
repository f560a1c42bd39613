"""Answers that are Python, graded by running tests in the sandbox."""

import ast
import os
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from klrepro.machine.sandbox import passes_tests, require_sandbox
from klrepro.tasks.graders.base import GoldError, Grade, Grader, Sample

_BLOCK = re.compile(
    r"^[ \t]*```(?P<language>\w*)[ \t]*\n(?P<code>.*?)(?:(?P<end>^[ \t]*```)|\Z)", re.MULTILINE | re.DOTALL
)
_BEGINS_CODE = re.compile(r"^(?:def|class|import|from) ", re.MULTILINE)
_DEFINES = re.compile(r"^(?:def|class) ", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_MOST_CUTS = 20


class CodeGrader(Grader):
    name = "code"
    summary = (
        "Strict runs the tests on the last closed block of Python that defines anything. Lenient also tries the "
        "answer's definitions alone, in a block or not."
    )
    instruction = "Give the code in one ```python block."
    runs_code = True

    def read_gold(self, value: Any) -> str:
        """The tests, as Python or as a list of statements."""
        if isinstance(value, str) and value.lstrip().startswith("["):  # a list, as a CSV file holds it
            tree = _parsed(value.strip())
            listed = getattr(tree.body[0], "value", None) if tree and len(tree.body) == 1 else None
            if isinstance(listed, ast.List):
                value = [getattr(each, "value", None) for each in listed.elts]
        statements = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in statements):
            raise GoldError("is not Python text, nor a list of statements.")
        tests = "\n".join(statements).replace("\r\n", "\n").strip()
        if not (tree := _parsed(tests)):
            raise GoldError("is not valid Python. For the grader code, it holds the tests.")
        run_at_once = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
        if not any(isinstance(each, ast.Assert | ast.Call) for node in run_at_once for each in ast.walk(node)):
            raise GoldError("runs no test, so any code would pass. Use assert, or call the function that does.")
        return tests

    def grade(self, sample: Sample) -> Grade:
        text = sample.output.replace("\r\n", "\n")
        blocks = [each for each in _BLOCK.finditer(text) if each["language"].lower() in ("python", "python3", "py", "")]
        closed = [block["code"] for block in blocks if block["end"]]
        chosen = ([code for code in closed if _DEFINES.search(code)] or closed or [""])[-1]
        if chosen and passes_tests(chosen, sample.gold):
            return Grade(strict=True, lenient=True, in_format=True)
        definitions = [node for piece in [block["code"] for block in blocks] or [text] for node in _definitions(piece)]
        loose, tried = "\n".join(definitions), _parsed(chosen)
        was_tried = tried and len(blocks) == 1 and len(definitions) == len(tried.body)
        is_new = bool(loose) and not was_tried
        return Grade(strict=False, lenient=is_new and passes_tests(loose, sample.gold), in_format=bool(closed))

    def grade_all(self, samples: Sequence[Sample]) -> list[Grade]:
        require_sandbox()
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(self.grade, samples))  # parsing warns of a model's odd escapes

    def check_ready(self) -> None:
        require_sandbox()


def _definitions(text: str) -> list[str]:
    """Without the prose around them, and without the answer's own prints and tests."""
    start = None if _parsed(text) else _BEGINS_CODE.search(text)
    text = text[start.start() :] if start else text
    margins = [len(text), *(line.start() for line in reversed(list(re.finditer(r"(?m)^\S", text))))]
    tree = next(filter(None, (_parsed(text[:end]) for end in margins[:_MOST_CUTS])), None)
    try:
        return [ast.unparse(node) for node in tree.body if isinstance(node, _DEFINITIONS)] if tree else []
    except (RecursionError, ValueError):
        return []


def _parsed(code: str) -> ast.Module | None:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
