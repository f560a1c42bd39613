"""Messages for the user. They go to standard error, which leaves standard output to --json."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from klrepro.errors import KlreproError

INTERRUPTED = 130


def printable(text: str) -> str:
    """Spell out control characters, so that quoted text cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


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
