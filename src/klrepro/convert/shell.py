"""Reads the words of a shell script's commands without running anything.

It follows variables, defaults, arrays and whole-number arithmetic. What only running could tell is marked UNKNOWN.
"""

import ast
import operator
import re
from collections.abc import Iterator
from typing import Any

UNKNOWN = "\0"

_BRACES = r"\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_PARENTHESES = r"\$\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)|`[^`]*`"
_EXPANSION = rf"{_BRACES}|{_PARENTHESES}|\$(?:[A-Za-z_]\w*|[\d@*#?$!])"
_DOUBLE_QUOTED = rf'"(?:\\.|{_BRACES}|{_PARENTHESES}|[^"\\])*+"'
_PIECE = re.compile(rf"""'[^']*'|{_DOUBLE_QUOTED}|{_EXPANSION}|\\.|[^\s;&|()<>]""", re.DOTALL)
_TOKEN = re.compile(rf"#[^\n]*|\\\n|\d?[<>]+&?|[\n;&|()]|(?:(?!\\\n)(?:{_PIECE.pattern})|\\\n(?=\S))+", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod}
_OPERATIONS |= {ast.Div: operator.floordiv}
_OPENING, _CLOSING = ("if", "case", "for", "while"), ("fi", "esac", "done")
_MAX_CHARACTERS = 100_000  # of one variable


class Script:
    def __init__(self, text: str) -> None:
        self.variables: dict[str, list[str]] = {"HOME": ["~"], "@": [], "*": []}
        self.commands: list[list[str]] = []
        self.conditional: set[str] = set()
        """Variables that a branch sets. Each keeps the value that it had before, or else takes the first branch's."""
        depth = 0
        for words in _statements(text):
            depth += (words[0] in _OPENING) - (words[0] in _CLOSING)
            while words and words[0] in ("export", "local", "readonly", "declare", "then", "else", "do", "-a"):
                words = words[1:]
            if words:
                self._follow(words, is_conditional=depth > 0)

    def _follow(self, words: list[str], is_conditional: bool) -> None:
        if not (found := _ASSIGNMENT.fullmatch(words[0])):
            self.commands.append([each for word in words for each in self._expand(word)])
            return
        name, is_added, value = found.groups()
        is_array = words[1:2] == ["("]
        if is_array:
            values = [each for word in words[2:] if word != ")" for each in self._expand(word)]
        else:
            values = [" ".join(self._expand(value, splits=False))]
        if is_added:
            before = self.variables.get(name, [])
            values = before + values if is_array else ["".join(before + values)]
        if is_conditional:
            self.conditional.add(name)
        if not (is_conditional and name in self.variables):
            self.variables[name] = values if sum(map(len, values)) < _MAX_CHARACTERS else [UNKNOWN + name]
        if words[1:] and not is_array:
            self._follow(words[1:], is_conditional)

    def _expand(self, word: str, splits: bool = True) -> list[str]:
        """Only a variable that stands alone gives several words."""
        if alone := re.fullmatch(r'"?\$(?:\{(\w+)\[[@*]\]\}|\{?([@*])\}?)"?', word):
            return self.variables.get(alone[1] or alone[2], [])
        text = "".join(map(self._piece, _PIECE.findall(word.replace("\\\n", ""))))
        return text.split() if splits and re.fullmatch(_EXPANSION, word) else [text]

    def _piece(self, piece: str) -> str:
        if piece.startswith("'") and len(piece) > 1:
            return piece[1:-1]
        if piece.startswith('"') and len(piece) > 1:
            return re.sub(rf'\\[$"\\`]|{_EXPANSION}', lambda found: self._piece(found[0]), piece[1:-1])
        if piece.startswith("\\"):
            return piece[1:]
        if piece.startswith("$(("):
            return self._arithmetic(piece[3:-2])
        if len(piece) == 1:
            return piece
        found = re.fullmatch(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?::?[-=](.*))?\}|\$(\w+|[@*])", piece, re.DOTALL)
        if found and (value := " ".join(self.variables.get(found[1] or found[3], []))):
            return value
        if found and found[2] is not None:
            return "".join(self._piece(each) for each in re.findall(rf"{_PIECE.pattern}|.", found[2], re.DOTALL))
        return "" if found and (found[1] or found[3]) in self.variables else UNKNOWN + piece

    def _arithmetic(self, text: str) -> str:
        def value(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATIONS[type(node.op)](value(node.left), value(node.right))
            return int(self.variables[node.id][0] if isinstance(node, ast.Name) else node.value)

        try:
            return str(value(ast.parse(self._piece(f'"{text}"').strip(), mode="eval").body))
        except (SyntaxError, ValueError, LookupError, AttributeError, ZeroDivisionError, RecursionError):
            return f"{UNKNOWN}$(({text}))"


def _statements(text: str) -> Iterator[list[str]]:
    """An array's words, with its parentheses, stay in its assignment. Redirections are left out."""
    words: list[str] = []
    is_in_an_array = is_redirected = False
    for token in [*_TOKEN.findall(text), "\n"]:
        if token.startswith("#") or token == "\\\n" or (token == "\n" and is_in_an_array):
            continue
        if token == "(" and words and words[-1].endswith("="):
            is_in_an_array = True
        elif token in "\n;&|()":
            if words:
                yield words
            words, is_in_an_array, is_redirected = [], False, False
            continue
        elif re.fullmatch(r"\d?[<>]+&?", token) or is_redirected:
            is_redirected = not is_redirected
            continue
        words.append(token)
