"""The help: commands by job, each with an example."""

from typing import Any

from typer.core import TyperArgument, TyperGroup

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


def _no_type(ctx: Any) -> None:
    """Typer prints an argument's Python type after its name, and has no setting to leave it out."""


class CommandsByJob(TyperGroup):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        for examples in EXAMPLES.values():
            if command and cmd_name in examples:
                command.epilog = f"\b\nExample: {examples[cmd_name]}"  # \b keeps it on one line
                for argument in (each for each in command.params if isinstance(each, TyperArgument)):
                    vars(argument)["display_type_rich"] = _no_type
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, examples in EXAMPLES.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(name, f"{self.commands[name].help}\n\n\b\n$ {examples[name]}") for name in examples]
                )
