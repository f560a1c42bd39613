"""Jinja templates that hold prose. They give plain text, which the page's own template escapes later."""

import re
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from klrepro.util.numbers import number, percent, points


def wording_in(folder: Path) -> Environment:
    templates = Environment(loader=FileSystemLoader(folder), undefined=StrictUndefined)
    templates.filters |= {"number": number, "percent": percent, "points": points, "listed": listed, "counted": counted}
    return templates


def paragraph(text: object) -> str:
    """Without the line breaks and the indentation of its template, also where those stand before punctuation."""
    return re.sub(r" ([,.;:])(?= |$)", r"\1", " ".join(str(text).split()))


def listed(items: Iterable[object]) -> str:
    """As in 'a, b and c'."""
    words = list(map(str, items))
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(count: float, noun: str) -> str:
    """As in '1 seed' or '1,024 samples'."""
    return f"{count:,.0f} {noun}" if count == 1 else f"{count:,.0f} {noun}s"
