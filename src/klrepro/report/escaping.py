"""Keeps text as text in Markdown, LaTeX and CSV."""

import re

from klrepro.util.terminal import printable

# Markup, maths, and what a code host turns into a link. An underscore inside a word is none of these.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX_NAMES = {
    "\\": "textbackslash",
    "^": "textasciicircum",
    "~": "textasciitilde",
    "<": "textless",
    ">": "textgreater",
}
_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {char: f"\\{name}{{}}" for char, name in _LATEX_NAMES.items()}
_LATEX |= {char: f"{{{char}}}" for char in "[*"}  # at the start of a row, they would belong to the \\ before it


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def markdown_text(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in one_line(text))


def csv_text(text: str) -> str:
    """A spreadsheet would run what starts as a formula does."""
    return re.sub(r"^(?=[=+\-@])", "'", one_line(text))
