"""Messages for the user. They go to standard error, which leaves standard output to --json."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from klrepro.util.errors import KlreproError

INTERRUPTED = 130


def printable(text: str) -> str:
    """Spell out control characters, so that quoted text cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def teller(label: str) -> Callable[[str], None]:
    """Says each message after the label. It is no closure, since it is pickled for vLLM's process."""
    return partial(_say_after, label)


def _say_after(label: str, message: str) -> None:
    say(f"{label}  {message}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Ruled on a terminal. Elsewhere it is plain lines without the header, so each cell must explain itself."""
    is_ruled = sys.stdout.isatty()
    columns = (Column(name, overflow="fold") for name in header)
    laid_out = Table(*columns, box=box.ROUNDED if is_ruled else None, show_header=is_ruled)
    for row in rows:
        laid_out.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(color_system=None, width=None if is_ruled else 10_000)
    with console.capture() as captured:
        console.print(laid_out)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count so far. The bar stands below the messages, and only on a terminal."""
    console = Console(stderr=True, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda count: bar.update(task, completed=count)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End the process with a message and the right exit code when an expected failure passes through."""
    try:
        yield
    except KlreproError as error:
        say(f"error: {error}")
        raise SystemExit(error.exit_code) from None
    except OSError as error:
        say(f"error: {error}")
        raise SystemExit(KlreproError.exit_code) from None
    except KeyboardInterrupt:
        say("Interrupted.")
        raise SystemExit(INTERRUPTED) from None
