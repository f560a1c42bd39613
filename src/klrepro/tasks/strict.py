"""verl's strict GSM8K rule, restated so that records can be scored without torch. A test holds the two together."""

import re

_WINDOW = 300
_MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")


def strict_answer(output: str) -> str | None:
    marked = _MARKED_NUMBER.findall(output[-_WINDOW:])
    return marked[-1].replace(",", "") if marked else None


def strict_score(output: str, gold: str) -> bool:
    """The comparison is of strings, so '18.' and '18.0' are not '18'."""
    return strict_answer(output) == gold.replace(",", "")
