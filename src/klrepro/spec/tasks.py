"""The table of packaged tasks. Their config keys, command-line options and graders all follow from it.

A new task takes an entry here, the function that its `loader` names, and its golds' digests in data/golds.json.
`klrepro --help` reads this module, so it imports only the standard library.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TaskTokens:
    """The mean lengths of a task's texts, in tokens, from which a plan estimates a run's time."""

    question: float
    solution: float
    answer: float | None = None
    """The length of a model's answer, where the limit leaves room."""


@dataclass(frozen=True)
class Task:
    title: str
    loader: str
    """The function that returns the splits, as MODULE:FUNCTION. If the task has `files`, it takes their folder."""
    source: str
    """What verl's scripts call the task, and so what a reward is told."""
    sizes: Mapping[str, int]
    """The number of problems in each split. Only a task with a train split can be trained on."""
    grader: str = "number"
    files: str | None = None
    """What a folder must hold to take the place of a download. None is for a task that needs no download."""
    url: str = ""
    tokens: TaskTokens | None = None
    is_second_test_set: bool = False
    """Whether running.transfer may name it."""
    goes_with: str | None = None
    """The task for which this is the usual second test set. It borrows that one's worked examples and folder."""


# The tokens are rounded from the reference studies and public logs of verl.
TASKS = {
    "gsm8k": Task(
        title="GSM8K",
        loader="klrepro.tasks.data_sets:load_gsm8k",
        source="openai/gsm8k",
        sizes={"train": 7168, "dev": 305, "test": 1319},  # 7,168 is exactly 7 batches of 1,024
        files="GSM8K's files",
        url="https://github.com/openai/grade-school-math",
        tokens=TaskTokens(question=85, solution=60, answer=250),
    ),
    "generated": Task(
        title="generated word problems",
        loader="klrepro.tasks.generated:generate_splits",
        source="generated",
        sizes={"train": 1024, "dev": 256, "test": 512},
        tokens=TaskTokens(question=25, solution=20, answer=21),
    ),
    "smallest": Task(
        title="the smallest of six numbers",
        loader="klrepro.tasks.smallest:generate_splits",
        source="smallest",
        sizes={"train": 4096, "dev": 256, "test": 500},
        tokens=TaskTokens(question=30, solution=5, answer=5),
    ),
    "mbpp": Task(
        title="MBPP",
        loader="klrepro.tasks.data_sets:load_mbpp",
        source="mbpp",
        sizes={"train": 384, "dev": 90, "test": 500},
        grader="code",
        files="mbpp.jsonl",
        url="https://github.com/google-research/google-research/tree/master/mbpp",
        tokens=TaskTokens(question=120, solution=80, answer=200),
    ),
    "math500": Task(
        title="MATH-500",
        loader="klrepro.tasks.data_sets:load_math500",
        source="HuggingFaceH4/MATH-500",
        sizes={"test": 500},
        grader="math",
        files="MATH-500's test.jsonl",
        url="https://github.com/openai/prm800k",
        is_second_test_set=True,
    ),
    "svamp": Task(
        title="SVAMP",
        loader="klrepro.tasks.data_sets:load_svamp",
        source="svamp",
        sizes={"test": 1000},
        files="SVAMP.json",
        url="https://github.com/arkilpatel/SVAMP",
        is_second_test_set=True,
        goes_with="gsm8k",
    ),
    "smallest_hard": Task(
        title="the smallest of ten numbers",
        loader="klrepro.tasks.smallest:generate_hard_split",
        source="smallest_hard",
        sizes={"test": 500},
        is_second_test_set=True,
        goes_with="smallest",
    ),
}

TASKS_WITH_FILES = tuple(name for name, task in TASKS.items() if task.files)
"""The tasks that have a config key NAME=DIR and an option --NAME DIR."""

# The usual ones come first, since a summary names the first when no second test set was asked.
TRANSFER_TASKS = tuple(
    sorted((name for name in TASKS if TASKS[name].is_second_test_set), key=lambda name: not TASKS[name].goes_with)
)


def usual_transfer_task(trained_on: str) -> str | None:
    """The second test set that running.transfer=true stands for."""
    for name in TRANSFER_TASKS:
        if TASKS[name].goes_with == trained_on:
            return name
    return None
