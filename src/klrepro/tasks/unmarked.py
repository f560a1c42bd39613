"""The answer of a text that marks none. It is told from the givens by arithmetic, and not by words."""

from collections.abc import Sequence
from fractions import Fraction

from klrepro.tasks.answer_end import without_afterword
from klrepro.tasks.numerals import NUMBER, SENTENCE_END, values_in
from klrepro.tasks.statements import last_claim

_REACH = 1500  # characters at the end that are read for earlier numbers, so that time stays linear
_RECENT = 8  # numbers from which a result can follow


def unmarked_answer(text: str) -> Fraction | None:
    # Elsewhere 'with 2' is a circumstance.
    text = text.replace("left with ", "left ").replace("leaves us with ", "leaves us ")
    concluded = without_afterword(text)
    answer = _last_result(concluded)
    if answer is not None and len(concluded) < len(text) and (later := _last_result(text)) is not None:
        known = values_in(concluded[-_REACH:])
        if later not in known and _follows_from(later, known, answer):  # what seemed the conclusion was only a step
            return later
    return answer


def _last_result(text: str) -> Fraction | None:
    """What the last sentence puts forward, unless it also names a newer result: givens have been named earlier."""
    claim, end = last_claim(text), text[-_REACH:]
    if claim is None or end.rpartition("\n")[2].count(" ") < 2:
        return claim
    sentence = next((each for each in reversed(SENTENCE_END.split(end)) if NUMBER.search(each)), "")
    values = values_in(sentence)
    if len(values) < 2 or "=" in sentence or "**" in sentence:
        return claim
    named = values_in(end)
    since = named.index(claim) + 1 if claim in named else len(named)
    if since > len(named) - len(values):  # the claim itself is new
        return claim
    newer = sorted({named.index(value) for value in values if value in named[since:]} - set(range(since)), reverse=True)
    return next((named[place] for place in newer if _follows_from(named[place], named[:place])), claim)


def _follows_from(value: Fraction, earlier: Sequence[Fraction], using: Fraction | None = None) -> bool:
    """By one of the four operations on two recent numbers, of which one is `using` if that is given."""
    recent = set(earlier[-_RECENT:])
    operands = recent if using is None else {using}
    partners = ((value - each, value + each, value * each, value / each if each else None) for each in operands)
    return any(partner in recent for group in partners for partner in group)
