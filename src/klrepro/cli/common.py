"""Options and output that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from klrepro.util.terminal import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Gsm8k = Annotated[Path | None, typer.Option(metavar="DIR", help="A folder with GSM8K's files, in place of the hub.")]
Svamp = Annotated[Path | None, typer.Option(metavar="DIR", help="A folder with SVAMP.json, in place of a download.")]
Mbpp = Annotated[Path | None, typer.Option(metavar="DIR", help="A folder with mbpp.jsonl, likewise.")]
Math500 = Annotated[Path | None, typer.Option(metavar="DIR", help="A folder with MATH-500's test.jsonl, likewise.")]
GraderName = Annotated[
    str, typer.Option(metavar="NAME", help="number, math, choice, text, code, or your own FILE.py:FUNCTION.")
]
Entity = Annotated[str | None, typer.Option(help="The W&B user or team. By default WANDB_ENTITY, or the login's.")]
Project = Annotated[str, typer.Option(help="The W&B project.")]


def show(found: dict[str, Any], describe: Callable[[dict[str, Any]], str], as_json: bool) -> None:
    print(json.dumps(found, allow_nan=False) if as_json else printable(describe(found)))
