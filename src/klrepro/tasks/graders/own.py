"""A user's function as the grader."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from klrepro.recipe.own_files import checksum_of_code
from klrepro.tasks.graders.base import Grade, Grader, Sample, as_json
from klrepro.tasks.own_reward import call_own_function, finite_number, load_own_function, offered_for


class OwnGrader(Grader):
    summary = "The study's own function grades the answers. If it gives one score, that stands for both."
    instruction = ""
    runs_code = True

    def __init__(self, file: Path, function: str) -> None:
        self.file, self.function = file, function
        self.name, self.version = f"{file.name}:{function}", f"sha256:{checksum_of_code([file], 'The grader')}"

    def read_gold(self, value: Any) -> str:
        if isinstance(value, list | dict):
            return as_json(value)
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    def grade(self, sample: Sample) -> Grade:
        return self.grade_all([sample])[0]

    def grade_all(self, samples: Sequence[Sample]) -> list[Grade]:
        async def together() -> list[Grade]:
            return await asyncio.gather(*map(self._grade, samples))

        with contextlib.redirect_stdout(sys.stderr):  # standard output is for --json
            try:
                asyncio.get_running_loop()
            except RuntimeError:
                return asyncio.run(together())
            with ThreadPoolExecutor(1) as pool:  # as in a notebook, whose thread has a loop already
                return pool.submit(asyncio.run, together()).result()

    def check_ready(self) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            load_own_function("grader", self.file, self.function, tuple(offered_for(Sample("", ""))))

    async def _grade(self, sample: Sample) -> Grade:
        result = await call_own_function("grader", self.file, self.function, offered_for(sample, _decoded(sample.gold)))
        parts = result if isinstance(result, Mapping) else {"strict": result}

        def is_met(*keys: str) -> bool:
            value = next((parts[key] for key in keys if key in parts), None)
            return finite_number(value, f"The grader {self.name}", result) >= 1

        strict = is_met("strict", "acc", "score", "lenient")
        lenient = is_met("lenient", "strict", "acc", "score")
        return Grade(strict, lenient, is_met("in_format") if "in_format" in parts else True)


def _decoded(gold: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(gold) if gold.startswith(("[", "{")) else gold
    return gold
