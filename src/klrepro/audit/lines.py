"""What the lines of a console or file log say, one message at a time."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\[(?:\d{1,2};)?\d{1,2}m")  # the escape is often lost in a paste
_RAY_PREFIX = re.compile(r"\([\w.]{1,80} pid=\d+(?:, ip=[\w.:]+)?\) ?")
_VALUE = r"(?:(?:np|numpy)\.\w+\(|tensor\()?([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))"
_STEP = re.compile(r"(?<![\w/])step:(\d{1,12}) - ")
_FIELD = re.compile(rf"(.{{1,300}}?): ?{_VALUE}")
_VALIDATION = re.compile(r"(Initial|Final) validation metrics: (.*)")
_ENTRY = re.compile(rf"'([^']{{1,300}})\\?': ?{_VALUE}")
_PIECE_OF_TEXT = re.compile(r"""\s*(["'])(.*)\1\)?\s*""")
_CONFIG_START = "{'actor_rollout_ref':"
_MAX_PIECES, _MAX_CONFIG_LINES = 400, 3000


@dataclass(frozen=True)
class Message:
    kind: Literal["step", "initial", "final"]
    metrics: dict[str, float]
    step: int = 0


@dataclass(frozen=True)
class LogLine:
    speaker: str
    """Ray's prefix, which tells apart the processes whose lines are mixed."""
    text: str


def clean_lines(text: str) -> list[LogLine]:
    lines = []
    for line in re.split(r"[\r\n]+", _COLOURS.sub("", text)):
        # A progress bar has no line end, so the next message may follow it on the same line.
        speakers, texts = ["", *_RAY_PREFIX.findall(line)], _RAY_PREFIX.split(line)
        lines += [LogLine(speaker, said) for speaker, said in zip(speakers, texts, strict=True) if said.strip()]
    return lines


def messages(lines: Sequence[LogLine]) -> Iterator[Message]:
    for place, line in enumerate(lines):
        if line.text.lstrip().startswith('{"'):
            yield from _from_json(line.text)
        elif step := _STEP.search(line.text):
            fields = filter(None, map(_FIELD.match, line.text[step.end() :].split(" - ")))
            yield Message("step", {field[1]: float(field[2]) for field in fields}, int(step[1]))
        elif validation := _VALIDATION.search(line.text):
            text = _unwrapped(validation[2], _said_next(lines, place, _MAX_PIECES))
            metrics = {name.removesuffix("\\"): float(value) for name, value in _ENTRY.findall(text)}
            yield Message("initial" if validation[1] == "Initial" else "final", metrics)


def printed_config(lines: Sequence[LogLine]) -> dict[str, Any]:
    """The last config that verl printed, or nothing."""
    starts = [place for place, line in enumerate(lines) if line.text.startswith(_CONFIG_START)]
    if not starts:
        return {}
    pieces = [lines[starts[-1]].text]
    for text in _said_next(lines, starts[-1], _MAX_CONFIG_LINES):
        if not text.startswith(" "):
            break
        pieces.append(text)
    depth = 0
    for count, piece in enumerate(pieces, 1):
        if (depth := depth + piece.count("{") - piece.count("}")) == 0:
            try:
                return dict(ast.literal_eval("\n".join(pieces[:count])))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                break
    return {}


def _said_next(lines: Sequence[LogLine], place: int, limit: int) -> Iterator[str]:
    following = (lines[later] for later in range(place + 1, min(len(lines), place + 4 * limit)))
    return islice((line.text for line in following if line.speaker == lines[place].speaker), limit)


def _unwrapped(start: str, following: Iterator[str]) -> str:
    """pprint breaks a long message into string literals, one a line."""
    text = start.rstrip()[:-1] if start.rstrip().endswith(('"', "'")) else start
    for line in following:
        if "}" in text or text.startswith("None"):
            break
        if piece := _PIECE_OF_TEXT.fullmatch(line):
            text += piece[2]
    return text


def _from_json(text: str) -> Iterator[Message]:
    """verl's file logger nests the metrics under `data`; a record's metrics.jsonl is flat."""
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return
    values = row.get("data", row)
    if type(row.get("step")) is int and isinstance(values, dict) and not row.get("abandoned"):
        # Its JSON library writes NaN as null.
        numbers = {name: "nan" if value is None else value for name, value in values.items() if name != "step"}
        usable = (
            name for name, value in numbers.items() if type(value) in (int, float) or value in ("nan", "inf", "-inf")
        )
        yield Message("step", {name: float(numbers[name]) for name in usable}, row["step"])
