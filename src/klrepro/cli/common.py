"""What the commands share: options, output and the help."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperArgument, TyperGroup

from klrepro.spec.tasks import TASKS, TASKS_WITH_FILES
from klrepro.util.terminal import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
GraderName = Annotated[
    str, typer.Option(metavar="NAME", help="number, math, choice, text, code, or your own FILE.py:FUNCTION.")
]
Entity = Annotated[str | None, typer.Option(help="The W&B user or team. By default WANDB_ENTITY, or the login's.")]
Project = Annotated[str, typer.Option(help="The W&B project.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. verl.<key> reaches verl's own. Repeatable."),
]

_Result = TypeVar("_Result")
_Command = Callable[..., None]


EXAMPLES = {
    "Run a study": {
        "list": "klrepro list keys",
        "doctor": "klrepro doctor",
        "plan": "klrepro plan paper --fit 4x80",
        "reproduce": "klrepro reproduce mini --seeds 3 --set actor.lr=3e-4",
        "status": "klrepro status results/mini",
        "evaluate": "klrepro evaluate HuggingFaceTB/SmolLM2-135M-Instruct --limit 100",
        "clean": "klrepro clean",
    },
    "Check results": {
        "verify": "klrepro verify results/reference",
        "replicate": "klrepro replicate results/mini --arm grpo --seed 1",
        "leaderboard": "klrepro leaderboard results/mine-skill",
        "score": "klrepro score answers.jsonl --grader math",
        "compare": "klrepro compare before.jsonl after.jsonl",
        "audit": "klrepro audit verl.log",
        "evidence": "klrepro evidence --json",
    },
    "Share results": {
        "report": "klrepro report results/mini",
        "tabulate": "klrepro tabulate results/mini --split dev",
        "pack": "klrepro pack results/mini --out packed/mini",
        "publish": "klrepro publish results/mini --dry-run",
    },
    "From and to plain verl": {
        "import": "klrepro import run_grpo.sh --out mine.yaml",
        "export": "klrepro export paper --arm grpo --out exported",
    },
}


class CommandsByJob(TyperGroup):
    """Lays the help out as EXAMPLES has it: in groups, and with an example of each command."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        if command is None:
            return None
        for examples in EXAMPLES.values():
            if cmd_name in examples:
                command.epilog = f"\b\nExample: {examples[cmd_name]}"  # \b keeps it on one line
        for parameter in command.params:
            if isinstance(parameter, TyperArgument):
                # Typer prints an argument's Python type after its name, and has no setting to leave it out.
                vars(parameter)["display_type_rich"] = lambda ctx: None
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, examples in EXAMPLES.items():
            rows = [(name, f"{self.commands[name].help}\n\n\b\n$ {example}") for name, example in examples.items()]
            with formatter.section(job):
                formatter.write_dl(rows)


def show(result: _Result, describe: Callable[[_Result], str], as_json: bool) -> None:
    print(json.dumps(result, allow_nan=False) if as_json else printable(describe(result)))


def with_task_folders(tasks: Sequence[str] = TASKS_WITH_FILES) -> Callable[[_Command], _Command]:
    """Gives a command an option such as --gsm8k DIR for each of the tasks, in place of its `task_folders`."""

    def decorate(command: _Command) -> _Command:
        options = {task: _folder_option(task) for task in tasks}

        @functools.wraps(command)
        def with_options(**arguments: object) -> None:
            folders = {task: arguments.pop(option.name) for task, option in options.items()}
            command(**arguments, task_folders={task: folder for task, folder in folders.items() if folder})

        parameters = dict(inspect.signature(command).parameters)
        del parameters["task_folders"]
        parameters |= {option.name: option for option in options.values()}
        # Typer reads the options from these two.
        vars(with_options)["__signature__"] = inspect.Signature(list(parameters.values()))
        with_options.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return with_options

    return decorate


def _folder_option(task: str) -> inspect.Parameter:
    meaning = f"A folder with {TASKS[task].files}, in place of a download."
    annotation = Annotated[Path | None, typer.Option(f"--{task}", metavar="DIR", help=meaning)]
    name = f"folder_of_{task.replace('-', '_')}"
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
