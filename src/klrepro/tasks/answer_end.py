"""Where the answer to this question ends. Base models run on: into a loop, another turn or another problem.

What may follow an answer has no end of forms, so it is not listed. Once a text has stated its answer, it goes on only
by taking that back, by restating it, or by calculating with it.
"""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from klrepro.tasks.numerals import NUMBER, SENTENCE_END, calculations, values_in
from klrepro.tasks.statements import Marking, Statement, find_statements

_LOOP_SIGN = 16  # characters at the end that must have come before
_MOST_OPENINGS = 30  # no answer asks itself more questions, and the bound keeps time linear

_SPEAKERS = ("Human", "User", "Assistant", "System", "用户", "助手")
_TITLES = ("Q", "Question", "Problem", "Exercise", "Example", "Task", "Instruction", "问题", "题目")
_SPEAKS = r"[*\]>]{0,2}(?::(?![ *$]{0,4}\d)|[ \t]{0,4}\n)"  # before a number, it is an item of a list
_TURNS = (
    r"<(?:\|[^<>\n]{1,30}\||/s|eos|end_of_turn)>",
    r"\[INST\]",
    r"You are an? (?:\w{1,20} ){0,3}(?:AI|assistant)\b",
    *(rf"{name[0]}(?<![a-z,] .)(?i:{name[1:]}){_SPEAKS}" for name in _SPEAKERS),
    r"\n(?<=[nrtm]\n)(?:" + "|".join(rf"(?<={name}\n)(?<! {name}\n)" for name in map(str.lower, _SPEAKERS[:4])) + ")",
    r":(?:(?<=\nuser:)|(?<=\nhuman:))",
)
_TASKS = ("Find", "Calculate", "Compute", "Determine", "Solve")
_QUESTIONS = (
    r"\?",
    r"\"(?=####\")",  # the prompt's instruction
    *(rf"{verb[0]}(?<=[a-z]\. .){verb[1:]} [^\n=:.]{{1,200}}\." for verb in _TASKS),
    rf", (?:then )?(?:{'|'.join(_TASKS).lower()}) [^\n=:.]{{1,200}}\.",
)
_HEADINGS = [rf"{title[0]}(?i:{title[1:]})[ #]{{0,2}}\d{{0,3}}\*{{0,2}}(?:[:\]]|(?=\n))" for title in _TITLES]
_TURN, _HEADING = (re.compile("|".join(patterns)) for patterns in (_TURNS, _HEADINGS))
# Each branch begins with a plain and rare character, which lets `re` skip ahead: that is several times as fast.
_OPENING = re.compile("|".join([*_TURNS, *_HEADINGS, *_QUESTIONS]))
_START = r"(?:^|(?<=[.!?。]))[\W_]{0,8}"
_CONCLUSION = re.compile(
    rf"{_START}(?:(?:So|Therefore|Thus|Hence|In total|In all|Altogether)\b|所以|因此)|nswer is|^A:|\*\*\$?\d", re.M
)
_CHECK = re.compile(
    r"(?:(?:Let's|Let us|Let me|We can|To|As a|Quick|Sanity) (?:double.|quickly )?(?:check|verify|confirm)(?! how)"
    r"|Check(?:ing)?\*{0,2}:|Double.check|Verif|Note\b|Indeed|验算|检验)"
)
_HYPOTHESIS = re.compile(rf"{_START}(?:If|Had|Suppose|For example|Similarly)\b", re.M)
_DOUBT = re.compile(r"[^A-Z]{0,60}(?:No[,.]|But|However|Actually|Hmm|Sorry|Hold on|On second|Let(?: me|'s) re|Round)")
_SECOND_THOUGHT = re.compile(
    r"\b(?:Wait\b|(?:But|Oh|No),? wait|Oops|Actually,|[Cc]orrect(?:ed)? answer(?: is| should|:))|等等"
)
_RETRACTION = re.compile(
    r"(?i:(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))|I made an? (?:mistake|error)"
    r"|my mistake|I mis(?:read|calc|count)|correction:)|不对"
)
_QUANTITY = re.compile(r"\d[\d,./]*|\b(?i:two|three|four|five|six|seven|eight|nine|ten|twelve|twenty|twice|half)\b")
_WORD = re.compile(r"[^\W\d]{4,}")
_NEW_MATTER = re.compile(r"[^\W\d]{2} \S{1,30} [^\W\d]{2}|[\u3040-\ud7a3]{4}|\d ?[-+*/\u00d7÷] ?\d[^\n]{0,40}=")


def without_loop(text: str) -> str:
    """A text that ends in a loop is cut after the first round, since the length limit may have cut the last."""
    period = len(text) - _LOOP_SIGN - text.rfind(text[-_LOOP_SIGN:], 0, -1)
    if not 0 < period <= len(text) // 2 or text[-period:] != text[-2 * period : -period]:
        return text
    start = len(text) - period
    while start and text[start - 1] == text[start - 1 + period]:
        start -= 1
    last = start + period - 1
    end = SENTENCE_END.search(text, last, last + period + 1) or re.compile(r"\s|$").search(text, last)
    return text[: end.end()] if end else text


def own_problem(text: str) -> str:
    """Up to where another speaker or problem begins. What comes before any answer is only the prompt, said again."""
    if not (first := _OPENING.search(text)):
        return text
    stated = next(find_statements(text), None)
    for opening in islice(_OPENING.finditer(text, first.start()), _MOST_OPENINGS):
        start, is_titled = opening.start(), bool(_HEADING.match(opening[0] + "\n"))
        has_stated = stated is not None and stated.start < start
        if _TURN.match(text, start):
            if has_stated or "=" in text[:start] or NUMBER.search(text[:start].rpartition("?")[2]):
                return text[:start]
        elif stated and has_stated and not _answers_a_step(text, stated):
            if not _reconsiders(text[stated.end : start]):
                return text[:start]
        else:
            start = start if is_titled else _start_of_problem(text, start)
            end = _end_of_problem(text, opening.end()) if is_titled else opening.end()
            if _is_another_problem(text[:start], text[start:end], text[end:], is_titled):
                return text[:start]
    return text


def standing_statements(text: str) -> Iterator[Statement]:
    """Those of the statements that belong to the answer, and that it has not taken back."""
    statements = list(find_statements(text))
    if not statements:
        return
    standing = statements[:1]
    operands = _last_uses(text, statements) if len(statements) > 1 else {}
    is_unworked = "=" not in text[: statements[0].start]
    for later in statements[1:]:
        earlier = standing[-1]
        gap = text[earlier.end : later.start]
        if _reconsiders(gap):
            standing = []
        elif later.value != earlier.value:
            is_stump = len(text) - later.start < 40 and text.startswith(text[later.start :], earlier.start)
            is_guess = earlier is statements[0] and is_unworked
            is_open = earlier.marking < Marking.FINAL and (
                operands.get(earlier.value, -1) > earlier.start or (is_guess and later.marking > earlier.marking)
            )
            between = "\n".join(SENTENCE_END.split(gap)[1:-1])
            if (
                is_stump
                or _CHECK.search(gap)
                or (_HYPOTHESIS.search(gap) and not (is_open and later.marking > earlier.marking))
            ):
                break
            if not is_open and _NEW_MATTER.search(between):
                break
        standing.append(later)
    else:
        if (retraction := _RETRACTION.search(text, standing[-1].end)) and NUMBER.search(text, retraction.end()):
            return
    yield from standing


def without_afterword(text: str) -> str:
    """For a text that marks no answer: up to a check of it, or to the end of the paragraph that concludes it."""
    last_line = text.rpartition("\n")[2]
    if _CONCLUSION.match(last_line) and not _CHECK.search(last_line) and NUMBER.search(last_line):
        return text
    for check in islice(_CHECK.finditer(text), _MOST_OPENINGS):
        said, rest = text[: check.start()], text[check.start() :]
        is_done = _has_concluded(said) or (check[0] != "Note" and "=" in said)
        if is_done and not _reconsiders(rest) and not _has_concluded(rest):
            text = said
            break
    if "\n\n" in text:
        paragraphs = text.split("\n\n")
        for count in range(len(paragraphs), 0, -1):
            paragraph = paragraphs[count - 1].rstrip()
            if _has_concluded(paragraph) and not paragraph.endswith(":"):
                return "\n\n".join(paragraphs[:count])
            if "=" in paragraph or paragraph.endswith(":"):
                break
    return text


def _reconsiders(gap: str) -> bool:
    """Mild words of doubt count only at once, since problems use them too."""
    doubt = _DOUBT.match(gap)
    return bool(doubt or _SECOND_THOUGHT.search(gap) or _RETRACTION.search(gap))


def _has_concluded(text: str) -> bool:
    """Whether its last line with a number draws a conclusion, or says the result of a calculation again."""
    lines = text.split("\n")
    while lines and not NUMBER.search(lines[-1]):
        lines.pop()
    if not lines:
        return False
    done = calculations("\n".join(lines[-6:-1]))
    return bool(
        _CONCLUSION.search(lines[-1]) or (done and "=" not in lines[-1] and done[-1][1] in values_in(lines[-1]))
    )


def _answers_a_step(text: str, stated: Statement) -> bool:
    """Whether a statement answers a question that the text put to itself, and is calculated with later."""
    lead = text[: stated.start]
    is_asked = stated.marking < Marking.FINAL and "?" in lead and len(_QUANTITY.findall(lead.partition("?")[0])) < 3
    return is_asked and _uses(text[stated.end :], {stated.value})


def _start_of_problem(text: str, question: int) -> int:
    """A problem is the prose before its question: back to a blank line, a calculation or a conclusion."""
    paragraph = max(text.rfind("\n\n", 0, question), 0)
    ends = [paragraph, *(end.end() for end in SENTENCE_END.finditer(text, paragraph, question))]
    for start, end in zip(reversed(ends[:-1]), reversed(ends[1:]), strict=True):
        sentence = text[start:end]
        if "=" in sentence or "####" in sentence or "\\boxed" in sentence or _CONCLUSION.search(sentence):
            return end
        if sentence.endswith("\n") and NUMBER.search(text, end, question):
            return end
    return paragraph


def _end_of_problem(text: str, title: int) -> int:
    passage = text[title : title + 1000]
    return title + (passage.find("?") + 1 or len(re.split(r"(?<=\S)\n", passage, maxsplit=1)[0]))


def _is_another_problem(said: str, problem: str, work: str, is_titled: bool) -> bool:
    """It follows an answer, brings its own givens, and takes over neither the subject nor a result."""
    starts_midline = not is_titled and problem[:1] != "\n" and said[-1:] != "\n"
    if (
        not NUMBER.search(said.rpartition("?")[2])
        or _reconsiders(problem)
        or ("=" in problem and not is_titled and problem[:2] != "\n\n")
    ):
        return False
    is_step = bool(re.match(r"Q\w{0,7} ?\d", problem)) and "?" in said  # one of a numbered series
    is_apart = not is_step and (is_titled or problem.startswith("\n\n"))
    problem = _HEADING.sub("", problem)
    results, has_concluded = {result for _, result in calculations(said)}, _has_concluded(said)
    is_answered = bool(results) or (has_concluded and not starts_midline)
    needed = 2 - (is_apart and has_concluded) - (is_apart and is_titled and is_answered)
    if len(_QUANTITY.findall(problem)) < needed or not (is_apart or is_answered):
        return False
    words = set(_WORD.findall(problem.lower()))
    shared = len(words.intersection(_WORD.findall(said.lower()))) / max(len(words), 1)
    if is_answered and len(words) > 7 and shared < 0.25 and len(SENTENCE_END.findall(problem.strip())) > 1:
        return True
    if not is_titled and shared >= 0.4 and len(SENTENCE_END.findall(problem.strip())) < 2:
        return False
    return not _uses(work, (results or set(values_in(said))) - set(values_in(problem)))


def _uses(work: str, results: set[object]) -> bool:
    """Whether the work up to its own answer takes one of the results, and not only reaches the same number itself."""
    stated = next(find_statements(work), None)
    for operands, result in calculations(work[: stated.end] if stated else work):
        if results.intersection(operands):
            return True
        results = results - {result}
    return False


def _last_uses(text: str, statements: list[Statement]) -> dict[object, int]:
    """For each number, the end of the last statement whose work calculates with it."""
    return {
        operand: end
        for start, end in pairwise(statement.end for statement in statements)
        for operands, _ in calculations(text[start:end])
        for operand in operands
    }
