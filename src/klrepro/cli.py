"""The `klrepro` command. Imports are inside the commands, so that --help is quick."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from klrepro.errors import InputError
from klrepro.terminal import errors_as_messages

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. verl.<key> reaches verl's own. Repeatable."),
]


@app.callback()
def about() -> None:
    """Does KL-regularised PPO in verl take Qwen2.5-7B from 36% to 56% on GSM8K?"""


@app.command()
def plan(
    study: Annotated[str, typer.Argument(help="paper, origin, pilot or mini.")],
    assignments: Assignments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object, with verl's whole config.")] = False,
) -> None:
    """Show what a study would run and roughly what it would cost. Works offline, on any machine."""
    from klrepro.recipe.describe import plan_as_object, plan_as_text
    from klrepro.recipe.load import parse_settings
    from klrepro.recipe.plan import make_plan

    planned = make_plan(study, parse_settings(assignments or []))
    print(json.dumps(plan_as_object(planned)) if as_json else plan_as_text(planned))


@app.command()
def reproduce(
    study: Annotated[str | None, typer.Argument(help="By default, the largest that this machine fits.")] = None,
    seeds: Annotated[int | None, typer.Option(help="How many seeds to run.")] = None,
    arms: Annotated[str | None, typer.Option(metavar="A,B", help="Which arms to run.")] = None,
    gsm8k: Annotated[Path | None, typer.Option(help="A folder with GSM8K's files, in place of the hub.")] = None,
    model: Annotated[str | None, typer.Option(help="Another model: a hub name or a folder.")] = None,
    scratch: Annotated[Path | None, typer.Option(help="Where logs go, in place of ./scratch.")] = None,
    results: Annotated[Path | None, typer.Option(help="Where results go, in place of ./results.")] = None,
    assignments: Assignments = None,
) -> None:
    """Prepare the data, train every arm and write the report, in the current folder."""
    import importlib.util

    from klrepro.files import write_json
    from klrepro.paths import WORKFLOW_ROOT

    if not importlib.util.find_spec("snakemake"):
        raise InputError('Training is not installed. Use ./run, or install klrepro with: pip install ".[train]"')
    texts = {"study": study, "arms": arms, "gsm8k": gsm8k, "model": model, "scratch": scratch, "results": results}
    config: dict[str, Any] = {key: str(value) for key, value in texts.items() if value is not None}
    config |= {"set": assignments or []} | ({} if seeds is None else {"seeds": seeds})
    # In a file, because --config would guess at types, and read a folder named 1.10 as 1.1.
    config_file = Path(".snakemake/klrepro-config.json")
    write_json(config_file, config)
    workflow = ["reproduce", "--cores=all", f"--snakefile={WORKFLOW_ROOT / 'Snakefile'}", f"--configfile={config_file}"]
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", *workflow])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    with errors_as_messages():
        app()
