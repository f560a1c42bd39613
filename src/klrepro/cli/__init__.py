"""The `klrepro` command. Imports are inside the commands, so that --help is quick."""

import importlib.metadata
import io
import sys
from typing import Annotated

import typer

from klrepro.cli import checking, running, sharing
from klrepro.util.terminal import errors_as_messages

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"klrepro {importlib.metadata.version('klrepro')}")
        raise typer.Exit


@app.callback()
def about(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Does KL-regularised PPO in verl take Qwen2.5-7B from 36% to 56% on GSM8K?"""


for group in (running, checking, sharing):
    app.add_typer(group.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    with errors_as_messages():
        app()
