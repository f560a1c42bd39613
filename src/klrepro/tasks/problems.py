"""A problem, its prompt, and the files in which verl reads it."""

import io
from dataclasses import dataclass
from pathlib import Path

from klrepro.util.digests import digest_of_value
from klrepro.util.files import write_atomically

INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'  # verl's, to the letter
SPLITS = ("train", "dev", "test")
EVALUATED_SPLITS = ("dev", "test")


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: str
    gold: str
    solution: str = ""
    """Worked, for when the problem is an example."""
    examples: tuple["Problem", ...] = ()
    """Asked and answered before it, as earlier turns of the chat."""

    @classmethod
    def asking(cls, id: str, question: str, gold: str, solution: str = "") -> "Problem":
        return cls(id, f"{question} {INSTRUCTION}", gold, solution)

    @property
    def question(self) -> str:
        return self.prompt.removesuffix(f" {INSTRUCTION}")

    @property
    def messages(self) -> list[dict[str, str]]:
        turns = [turn for each in self.examples for turn in (("user", each.prompt), ("assistant", each.solution))]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", self.prompt)]]


Splits = dict[str, list[Problem]]


def split_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.parquet"


def write_splits(folder: Path, splits: Splits) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for split, problems in splits.items():
        rows = [
            {
                "data_source": split,  # verl reports validation by source, which keeps dev and test apart
                "prompt": problem.messages,
                "reward_model": {"style": "rule", "ground_truth": problem.gold},
                "extra_info": {"id": problem.id, "index": index},
                "solution": problem.solution,
            }
            for index, problem in enumerate(problems)
        ]
        content = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows), content)
        write_atomically(split_file(folder, split), content.getvalue())


def read_splits(folder: Path) -> Splits:
    import pyarrow.parquet as pq

    return {
        split: [
            Problem(
                row["extra_info"]["id"],
                row["prompt"][-1]["content"],
                row["reward_model"]["ground_truth"],
                row["solution"],
                _examples_in(row["prompt"]),
            )
            for row in pq.read_table(split_file(folder, split)).to_pylist()
        ]
        for split in SPLITS
    }


def digest_of_splits(splits: Splits) -> str:
    return digest_of_value(
        {split: [[p.id, p.prompt, p.gold, *p.messages[:-1]] for p in problems] for split, problems in splits.items()}
    )


def _examples_in(messages: list[dict[str, str]]) -> tuple[Problem, ...]:
    pairs = enumerate(zip(messages[:-1:2], messages[1::2], strict=True))
    return tuple(Problem(f"example-{number}", asked["content"], "", said["content"]) for number, (asked, said) in pairs)
