"""Rewrites notations of which the reader of numbers would take only a piece, as it would take 34 from \\frac34."""

import re
from collections.abc import Callable
from decimal import Decimal

NO_NUMBER = "0/0"
"""The reader takes it for a number without a value."""

_ARGUMENT = r"\s?(?:\{([^{}]{1,30})\}|(\d))"
_GROUP = r"\{(?:[^{}]|\{[^{}]{0,60}\}){0,60}\}"
_ALONE = r"(?<![\w.,:^])"
_EXPONENT = r"(?:\{(-?\d\d?)\}|(-?\d\d?)(?!\d))"
_DECIMAL = r"(\d{1,15}(?:\.\d{1,15})?)"


def _fraction(found: re.Match[str]) -> str:
    return rf"\frac{{{found[1] or found[2]}}}{{{found[3] or found[4]}}}"


def _times_ten_to(found: re.Match[str]) -> str:
    return f"{Decimal(found[1]).scaleb(int(found[2] or found[3])):f}"


def _power(found: re.Match[str]) -> str:
    base, exponent = int(found[1]), int(found[2] or found[3])
    value = str(base ** abs(exponent))
    return NO_NUMBER if len(value) > 30 else value if exponent >= 0 else f"1/{value}"


# Each is tried only on a text that has its sign, which keeps the usual answer quick.
_REWRITES: list[tuple[str, str, str | Callable[[re.Match[str]], str]]] = [
    (r"\\", rf"\\[dt]?frac{_ARGUMENT}{_ARGUMENT}", _fraction),
    (r"\\", r"\{(-?\d{1,30}) ?\\over ?(\d{1,30})\}", r"{\1/\2}"),
    (
        r"\\",
        rf"\\[dt]?frac(?!\{{-?[\d.,]{{1,30}}\}}\{{[\d.,]{{1,30}}\}})(?=[^ ]{{0,30}}\\(?:pi|sqrt)){_GROUP}{_GROUP}",
        NO_NUMBER,
    ),
    (
        r"\\|√|π",
        rf"(?:{_ALONE}{_DECIMAL} ?)?(?:(?:\\sqrt|√) ?(?:{_GROUP}|\d{{1,9}})|\\pi\b|π)(?:/\d{{1,9}})?",
        NO_NUMBER,
    ),
    (r"\^", rf"{_ALONE}{_DECIMAL} ?(?:[*x\u00d7]|\\times|\\cdot) ?10\^{_EXPONENT}", _times_ten_to),
    (r"\^", rf"{_ALONE}(?<!/)(\d{{1,9}})\^{_EXPONENT}", _power),
    (r"e(?<=\de)|E(?<=\dE)", rf"{_ALONE}{_DECIMAL}[eE]\+?(-?\d\d?)()\b", _times_ten_to),
    (r":\d", rf"{_ALONE}(\d\d?):00\b", r"\1"),
    (r":\d", rf"{_ALONE}\d{{1,3}}(?::\d{{1,3}}){{1,2}}\b", NO_NUMBER),  # a time, or a ratio
    (r",\d\d,", rf"{_ALONE}\d\d?(?:,\d\d){{1,5}},\d{{3}}\b", lambda found: found[0].replace(",", "")),  # India's
    (
        r",\d\d?\b",
        rf"{_ALONE}(\d{{1,3}}(?:\.\d{{3}}){{1,5}}|\d{{1,9}}),(\d\d?)(?!\w|[.,]\d)",
        lambda found: f"{found[1].replace('.', '')}.{found[2]}",
    ),
]
_COMPILED = [(re.compile(sign), re.compile(pattern), new) for sign, pattern, new in _REWRITES]
# One pattern each, since `re` skips ahead to a single character much faster than to one of a class.
_BETWEEN_DIGITS = [re.compile(rf"{sign}(?<=\d.)[-+\d]") for sign in ":,eE"]


def with_plain_numbers(text: str) -> str:
    if not _has_a_sign(text):
        return text
    for sign, pattern, new in _COMPILED:
        if sign.search(text):
            text = pattern.sub(new, text)
    return text


def _has_a_sign(text: str) -> bool:
    if "\\" in text or "^" in text or "√" in text or "π" in text:
        return True
    colon, comma, small_e, capital_e = _BETWEEN_DIGITS
    return bool(colon.search(text) or comma.search(text) or small_e.search(text) or capital_e.search(text))
