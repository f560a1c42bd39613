"""The `klrepro` command. Imports are inside the commands, so that --help is quick."""

import io
import sys

import typer

from klrepro.cli import checking, running, sharing
from klrepro.terminal import errors_as_messages

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def about() -> None:
    """Does KL-regularised PPO in verl take Qwen2.5-7B from 36% to 56% on GSM8K?"""


for group in (running, checking, sharing):
    app.add_typer(group.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    with errors_as_messages():
        app()
